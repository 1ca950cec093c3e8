"""An outbox and an inbox on SQLAlchemy 2, for effects that happen exactly once. See docs/outbox.md."""

from leveret.integrations import require

require("sql", "sqlalchemy", "greenlet")

from leveret.integrations.sql.inbox import Inbox  # noqa: E402
from leveret.integrations.sql.outbox import Outbox  # noqa: E402
from leveret.integrations.sql.relay import Relay  # noqa: E402

__all__ = ["Inbox", "Outbox", "Relay"]
