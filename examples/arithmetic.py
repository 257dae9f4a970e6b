"""Prints arithmetic problems for `samesay eval --task`: python examples/arithmetic.py COUNT > sums.jsonl"""

import json
import random
import sys


def problem(rng: random.Random) -> tuple[str, int]:
    a, b, c, d = rng.randint(20, 99), rng.randint(2, 19), rng.randint(2, 9), rng.randint(2, 9)
    return rng.choice(
        [
            (f"What is {a} + {b} - {c}?", a + b - c),
            (f"What is {b} * {c} + {a}?", b * c + a),
            (f"A shelf holds {a} books. {b} are lent out, and {c} new ones arrive. How many are on it now?", a - b + c),
            (f"There are {c} boxes with {b} eggs in each, and {d} loose eggs. How many eggs are there?", b * c + d),
        ]
    )


if __name__ == "__main__":
    rng = random.Random(0)
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 100):
        question, answer = problem(rng)
        print(json.dumps({"question": question, "answer": answer}))
