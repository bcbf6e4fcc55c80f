"""Generated workloads for eviction policies. A prompt is a list of block ids; time is counted in new sessions."""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import accumulate, count, cycle, islice
from random import Random

from kvferry.cli.launcher.plan import keys_of
from kvferry.protocol.keys import Keys

Prompts = Iterator[list[int]]
Workload = Callable[[Random], Prompts]


def generate(workload: Workload, seed: int, requests: int) -> list[Keys]:
    return [keys_of(prompt) for prompt in islice(workload(Random(seed)), requests)]


def _text(random: Random, typical: float, spread: float = 0.7) -> list[int]:
    return [random.getrandbits(63)] * max(round(typical * random.lognormvariate(0, spread)), 1)


def _sessions(
    random: Random, *, system: float, first: float, turn: float, gap: float, spread: float, stay: float, edit: int = 0
) -> Prompts:
    """Each turn rewrites the last `edit` blocks and adds more. After it, a session goes on with the chance `stay`."""
    systems = [_text(random, system) for _ in range(3)]
    due: list[tuple[float, list[int]]] = []
    for now in count():
        heappush(due, (now, random.choice(systems) + _text(random, first)))
        while due and due[0][0] <= now:
            time, prompt = heappop(due)
            yield prompt
            if random.random() < stay:
                later = time + gap * random.lognormvariate(0, spread)
                heappush(due, (later, prompt[: max(len(prompt) - edit, 0)] + _text(random, turn + edit)))


def chat(random: Random) -> Prompts:
    """Every conversation is as likely to go on as any other, so there is little to learn."""
    return _sessions(random, system=2, first=8, turn=3, gap=50, spread=1, stay=0.6)


def agents(random: Random) -> Prompts:
    """Long loops of tool calls, each of which drops the reasoning of the one before."""
    return _sessions(random, system=20, first=8, turn=2, gap=2, spread=0.6, stay=0.93, edit=1)


def documents(random: Random, count: int = 800, length: float = 12, skew: float = 0.9) -> Prompts:
    """New questions after shared prompts, of which a few are popular."""
    shared = [_text(random, length) for _ in range(count)]
    weights = list(accumulate(rank**-skew for rank in range(1, count + 1)))
    while True:
        yield random.choices(shared, cum_weights=weights)[0] + _text(random, 2)


def recency(random: Random, depth: float = 40) -> Prompts:
    """The more recent a prompt, the likelier it is to be repeated: no policy can expect to beat LRU."""
    stack: list[list[int]] = []
    while True:
        back = int(random.expovariate(1 / depth))
        stack.append(stack.pop(-1 - back) if back < len(stack) and random.random() < 0.8 else _text(random, 15))
        yield stack[-1]


def scan(random: Random, length: float = 30) -> Prompts:
    while True:
        yield _text(random, length)


def chat_with_scans(random: Random) -> Prompts:
    for prompts, requests in cycle([(chat(random), 450), (scan(random), 150)]):
        yield from islice(prompts, requests)


def shifts(random: Random) -> Prompts:
    phases: list[Workload] = [documents, scan, agents, chat, recency]
    for workload in cycle(phases):
        yield from islice(workload(random), 400)


def drawn(random: Random) -> Prompts:
    """Phases of one to three streams at once, with every parameter drawn from the seed."""

    def between(low: float, high: float) -> float:
        return float(low * (high / low) ** random.random())

    def stream() -> Prompts:
        sizes = {"system": between(1, 60), "first": between(2, 60), "turn": between(1, 10)}
        pace = {"gap": between(1, 200), "spread": between(0.1, 1.5), "stay": random.uniform(0.2, 0.95)}
        sessions = _sessions(random, **sizes, **pace, edit=random.choice([0, 0, 1, 3]))
        shared = documents(random, int(between(5, 3000)), between(2, 60), random.uniform(0.3, 1.3))
        loop = cycle(islice(scan(random, between(4, 40)), int(between(10, 400))))
        others = [shared, loop, recency(random, between(5, 200)), scan(random, between(4, 100))]
        return random.choice([sessions] * 3 + others)

    while True:
        streams = [stream() for _ in range(random.randint(1, 3))]
        for _ in range(int(between(300, 5000))):
            yield next(random.choice(streams))


WORKLOADS: dict[str, Workload] = {
    "chat": chat,
    "agent loops": agents,
    "shared prompts": documents,
    "recency": recency,
    "chat with scans": chat_with_scans,
    "shifts": shifts,
}
