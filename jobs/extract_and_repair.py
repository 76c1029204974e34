"""The program of extract-and-repair.yaml."""

import pydantic

PROMPT = "Give the customer, city, quantity, unit_price and total of this order as JSON.\n\n"


class Order(pydantic.BaseModel):
    customer: str
    city: str
    quantity: int = pydantic.Field(gt=0)
    unit_price: int
    total: int

    @pydantic.model_validator(mode="after")
    def adds_up(self):
        if self.quantity * self.unit_price != self.total:
            raise ValueError(f"total must be quantity times unit_price, which is {self.quantity * self.unit_price}")
        return self


async def program(row, llm):
    reply = await llm.chat(PROMPT + row["text"], json_schema=Order, repair=2)
    return {"id": row["id"]} | reply.parsed
