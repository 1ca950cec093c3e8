"""What the API and the billing service say to each other."""

from typing import Literal

from pydantic import BaseModel

Plan = Literal["basic", "pro"]


class PlanChosen(BaseModel):
    account: str
    plan: Plan


class UsageRecorded(BaseModel):
    account: str
    units: int


class InvoiceLineAdded(BaseModel):
    account: str
    cents: int
