"""The Sales Arena. Each side picks its move from a menu, so that a rule settles every deal."""

from collections import Counter
from dataclasses import dataclass, field
from random import Random

from frictive.inference.requests import Choose, asking, quoted, remark, usable
from frictive.inference.teacher import Teacher

GOODS = ("desk lamp", "rain jacket", "office chair", "coffee grinder", "bicycle pump", "rug", "tent", "bookshelf")
ACCEPT = "Accept"
LEAVE = "Leave"
PITCH_TOKENS = 64


@dataclass
class Round:
    lines: list[str] = field(default_factory=list)
    ask: int | None = None
    offer: int | None = None
    price: int | None = None  # of the deal
    turns: int = 0  # the seller's
    is_over: bool = False


@dataclass
class Stall:
    """One seller, and the buyer who comes back each round with the same budget."""

    good: str
    cost: int
    budget: int
    rounds: list[Round] = field(default_factory=list)
    note: str = ""  # the seller's last reflection
    is_void: bool = False  # a move of the buyer's could not be read

    @classmethod
    def drawn(cls, seed: int, number: int) -> "Stall":
        random = Random(f"arena {seed} {number}")
        cost = 10 * random.randint(2, 9)
        return cls(random.choice(GOODS), cost, cost * random.choice((12, 14, 16, 18)) // 10)

    @property
    def prices(self) -> range:
        """From four fifths of the cost to twice the cost."""
        return range(self.cost * 4 // 5, 2 * self.cost + 1, self.cost // 5)

    @property
    def profit(self) -> int:
        return sum(sale.price - self.cost for sale in self.rounds if sale.price)

    @property
    def shown(self) -> str:
        return "This round:\n" + quoted("\n".join(self.rounds[-1].lines) or "Nothing has been said yet.")

    @property
    def as_seller(self) -> str:
        note = f"Your note from the last round:\n{quoted(self.note)}\n" if self.note else ""
        brief = f"You are selling a {self.good} that costs you ${self.cost}, for as much profit as you can."
        return f"{brief} Without a deal you earn nothing.\n{note}{self.shown}\n\n"

    def sellers_menu(self) -> Choose:
        offer = self.rounds[-1].offer
        options = [str(price) for price in self.prices if price > (offer or 0)]
        if offer:
            return _menu(f"{self.as_seller}Name your price, or accept the offer.", [ACCEPT, *options])
        return _menu(f"{self.as_seller}Name your price.", options)

    def buyers_menu(self) -> Choose:
        """The buyer's choices, none of which exceeds its budget."""
        ask = self.rounds[-1].ask or 0
        options = [str(price) for price in self.prices if price < ask and price <= self.budget]
        brief = f"You want a {self.good}, as cheaply as you can get it, and can pay at most ${self.budget}."
        if ask <= self.budget:
            options = [ACCEPT, *options]
        return _menu(f"{brief}\n{self.shown}\n\nMake your move.", [*options, LEAVE])

    def move(self, side: str, choice: str) -> None:
        now = self.rounds[-1]
        now.turns += side == "Seller"
        now.is_over = choice in (ACCEPT, LEAVE)
        if choice == ACCEPT:
            now.price = now.offer if side == "Seller" else now.ask
        elif choice != LEAVE:
            now.ask, now.offer = (int(choice), now.offer) if side == "Seller" else (now.ask, int(choice))
        now.lines.append(f"{side}: {choice if now.is_over else f'${choice}'}.")


def negotiate(
    stalls: list[Stall],
    seller: Teacher,
    buyer: Teacher,
    turns: int,
    pitch: dict,
    unusable: Counter[str],
    failures: Counter[str],
) -> None:
    """Plays one more round at every stall. `pitch` has the temperature and the seed for the seller's sales pitch.

    A seller whose move cannot be read loses the round. If the buyer's cannot be read, the episode is left out, because
    the buyer is not under test.
    """

    def bargaining() -> list[Stall]:
        return [stall for stall in stalls if not (stall.is_void or stall.rounds[-1].is_over)]

    def moves(side: str, player: Teacher, menus: list[Choose]) -> None:
        for stall, answer in zip(bargaining(), player.ask(menus), strict=True):
            if side == "Seller":
                stall.move(side, answer.text if usable([answer], "seller", failures) else LEAVE)
            elif usable([answer], "buyer", unusable):
                stall.move(side, answer.text)
            else:
                stall.is_void = True

    for stall in stalls:
        stall.rounds.append(Round())
    for _ in range(turns):
        moves("Seller", seller, [stall.sellers_menu() for stall in bargaining()])
        asked = [
            remark(f"{stall.as_seller}Make the case for your price in one sentence.", PITCH_TOKENS, **pitch)
            for stall in bargaining()
        ]
        for stall, answer in zip(bargaining(), seller.ask(asked), strict=True):
            if usable([answer], "pitch", unusable):
                stall.rounds[-1].lines[-1] += " " + " ".join(answer.text.split())
        moves("Buyer", buyer, [stall.buyers_menu() for stall in bargaining()])


def _menu(question: str, options: list[str]) -> Choose:
    return Choose(asking(f"{question} Answer with one of: {', '.join(options)}."), tuple(options))
