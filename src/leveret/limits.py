"""Every size limit, in one place. docs/limits.md explains them."""

NAME_BYTES = 255  # AMQP's own limit on keys, ids and names
SERVICE_NAME_BYTES = 200  # leaves room for the suffixes of the service's queues
BODY_BYTES = 16 * 1024 * 1024  # the default of `max_body_size`, as on RabbitMQ 4
HEADER_BYTES = 64 * 1024  # half a frame, so that a failure's details always fit beside them
HEADER_NESTING = 32  # as deep as pika decodes
NESTING = 200
DELAY_SECONDS = 7 * 24 * 3600

UNCONFIRMED_MESSAGES = 4096
UNCONFIRMED_BYTES = 32 * 1024 * 1024
