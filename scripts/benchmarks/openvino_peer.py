"""OpenVINO GenAI, at its default precisions, on the GGUF file that llama.cpp gets."""

import sys
import time

from peer import converted
from work import Work

from samesay.kernels.cpu.library import default_threads


class OpenVino:
    """It samples greedily from token ids, and makes no text."""

    def __init__(self, model: str, form: str) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it then uses a stub that sends nothing
        import openvino
        import openvino_genai

        self._tensor, self._settings = openvino.Tensor, openvino_genai.GenerationConfig
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 1, 512, False
        threads = {"INFERENCE_NUM_THREADS": default_threads()}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            str(converted(model, form)), scheduler, "CPU", threads
        )

    def rate(self, work: Work) -> float:
        first = self._seconds(work, 1)
        return work.rate(self._seconds(work, work.steps + 1) - first if work.steps else first)

    def _seconds(self, work: Work, tokens: int) -> float:
        prompts = [self._tensor(prompt[None]) for prompt in work.prompts()]
        settings, start = self._settings(max_new_tokens=tokens, ignore_eos=True), time.perf_counter()
        replies = self._pipeline.generate(prompts, [settings] * len(prompts))
        elapsed = time.perf_counter() - start
        assert all(len(reply.m_generation_ids[0]) == tokens for reply in replies)
        return elapsed
