# Prometheus alert rules for Leveret's workers. docs/telemetry.md describes the metrics.
groups:
  - name: leveret
    rules:
      - alert: LeveretDeadLetters
        expr: sum by (service) (increase(leveret_messages_total{outcome="dead"}[10m])) > 0
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.service }} has new dead letters"
          description: "See their causes with: leveret dead groups {{ $labels.service }}"
      - alert: LeveretNotConsuming
        expr: sum by (service) (leveret_consuming) == 0 unless sum by (service) (leveret_breaker_open) > 0
        for: 2m
        labels:
          severity: page
        annotations:
          summary: "No worker of {{ $labels.service }} is consuming"
          description: "A worker's /ready says why."
      - alert: LeveretBreakerOpen
        expr: sum by (service) (leveret_breaker_open) > 0
        for: 5m
        labels:
          severity: page
        annotations:
          summary: "Something that {{ $labels.service }} depends on is down"
          description: "The backlog waits in the queue. A worker's /ready names the error."
      - alert: LeveretUnconfirmed
        expr: >-
          sum by (service) (leveret_unconfirmed) > 0
          and sum by (service) (rate(leveret_messages_total[2m])) == 0
        for: 3m
        labels:
          severity: page
        annotations:
          summary: "The broker is not confirming what {{ $labels.service }} publishes"
          description: "Look for an alarm, a full queue or a lost majority with: leveret doctor"
      - alert: LeveretManyRequeues
        expr: >-
          sum by (service) (rate(leveret_messages_total{outcome="requeued"}[10m]))
          > 0.1 * sum by (service) (rate(leveret_messages_total{outcome="handled"}[10m]))
        for: 15m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.service }} requeues more than a tenth as many messages as it handles"
          description: "See what waits with: leveret delayed list {{ $labels.service }}"
      - alert: LeveretReconnecting
        expr: sum by (service) (increase(leveret_reconnects_total[15m])) > 10
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.service }} keeps losing its connections"
          description: "Each loss can run a handler twice. The worker's log names the cause."
