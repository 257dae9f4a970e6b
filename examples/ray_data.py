"""Replies to a Parquet data set on a Ray cluster, with an engine in each worker.

    python examples/ray_data.py questions.parquet answers/ --prompt-column question --seed 7 --workers 2

A reply does not depend on its batch or its worker, so each is the one that `samesay batch --chat` gives, and a block
that Ray runs again after a failure comes out the same. It joins the cluster at RAY_ADDRESS, or else starts one here.
"""

import argparse
import json
import os

import pyarrow as pa
import ray

REPLY = pa.schema(
    {
        "text": pa.string(),
        "tokens": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float64()),
        "finish_reason": pa.string(),
        "error": pa.string(),
        "record": pa.string(),
    }
)


class Replier:
    """Ray makes one in each worker, and calls it with one batch of rows after another."""

    def __init__(self, options: argparse.Namespace) -> None:
        import samesay  # here, so that only workers start JAX and take a chip

        self._engine, self._column = samesay.load(options.model, num_pages=options.num_pages), options.prompt_column
        self._sampling = samesay.Sampling(seed=options.seed, max_tokens=options.max_tokens)

    def __call__(self, rows: pa.Table) -> pa.Table:
        started = [self._submit(text) for text in rows[self._column].to_pylist()]  # so that they share steps
        replies = pa.Table.from_pylist([x if isinstance(x, dict) else _cells(x.result()) for x in started], REPLY)
        names = [f"input_{name}" if name in REPLY.names else name for name in rows.column_names]
        return pa.table(rows.columns + replies.columns, names + REPLY.names)

    def _submit(self, text: str | None) -> object:
        """A handle, or the cells of a row that is refused: one bad row should not fail its block."""
        import samesay

        try:
            if not text:
                raise samesay.InputError(f"{self._column} is empty")
            return self._engine.submit([{"role": "user", "content": text}], self._sampling)
        except samesay.InputError as error:
            return {"error": str(error)}


def _cells(replies: list) -> dict[str, object]:
    [reply] = replies
    return {name: getattr(reply, name) for name in REPLY.names} | {"record": json.dumps(reply.record)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("input", help="a Parquet file, or a folder of them")
    parser.add_argument("output", help="a new folder, for Parquet files in no particular order")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt-column", default="prompt")
    parser.add_argument("--seed", type=int, required=True, help="the same for every worker")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--num-pages", type=int)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each worker")
    parser.add_argument("--gpus", type=int, default=0, help="for each worker")
    parser.add_argument("--batch-size", type=int, default=256, help="rows that a worker takes at a time")
    options = parser.parse_args()

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # A cluster of its own has a CPU to spare, for reading and writing.
    own = {"address": "local", "num_cpus": options.workers * options.cpus + 1, "include_dashboard": False}
    ray.init(**({} if "RAY_ADDRESS" in os.environ else own))
    ray.data.read_parquet(options.input).repartition(target_num_rows_per_block=options.batch_size).map_batches(
        Replier,
        fn_constructor_args=[options],
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        batch_size=options.batch_size,
        batch_format="pyarrow",
        num_cpus=options.cpus,
        num_gpus=options.gpus,
        runtime_env={"env_vars": {"SAMESAY_THREADS": str(options.cpus)}},
    ).write_parquet(options.output, mode=ray.data.SaveMode.ERROR)
