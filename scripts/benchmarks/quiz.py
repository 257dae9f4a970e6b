"""A multiple-choice task for lm-evaluation-harness, made up from a seed: who left what where."""

import random
from typing import Any

_PEOPLE = "Ada", "Boris", "Chen", "Dara", "Emil", "Fatima", "Goran", "Hana", "Ivo", "Jun"
_THINGS = "key", "lamp", "map", "ticket", "scarf", "letter", "basket", "camera"
_PLACES = "in the kitchen", "under the bed", "on the train", "at school", "behind the old shed", "in a red box"
_LETTERS = "ABCD"
SHOTS = 5


def _question(rng: random.Random, *, letters: bool) -> dict[str, Any]:
    people, things, places = rng.sample(_PEOPLE, 2), rng.sample(_THINGS, 2), rng.sample(_PLACES, len(_LETTERS))
    facts = " ".join(
        f"{who} left the {what} {where}." for who, what, where in zip(people, things, places, strict=False)
    )
    asked, choices = rng.randrange(len(people)), rng.sample(places, len(places))
    listed = "".join(f"{letter}. {choice}\n" for letter, choice in zip(_LETTERS, choices, strict=True))
    return {
        "text": f"{facts}\nQuestion: Where is the {things[asked]}?\n{listed * letters}Answer:",
        "choices": list(_LETTERS) if letters else choices,
        "answer": choices.index(places[asked]),
    }


def quiz(questions: int, seed: int, *, letters: bool = False, same_shots: bool = False) -> Any:
    """The task. Its choices are phrases, or the `letters` of a list. Each question draws its own shots, or not."""
    import datasets
    from lm_eval.api.task import ConfigurableTask

    rng = random.Random(seed)
    splits = {
        name: datasets.Dataset.from_list([_question(rng, letters=letters) for _ in range(count)])
        for name, count in (("train", 200), ("test", questions))
    }
    config = {
        "task": "quiz",
        "custom_dataset": lambda **_: datasets.DatasetDict(splits),
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n" if same_shots else "default"},
        "num_fewshot": SHOTS,
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": x, "aggregation": "mean", "higher_is_better": True} for x in ("acc", "acc_norm")],
    }
    task = ConfigurableTask(config=config)
    task.set_fewshot_seed(seed)
    return task
