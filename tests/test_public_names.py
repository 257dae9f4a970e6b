"""The public surface. Each name here is a promise: more may be added, and none may be removed or renamed.

Whatever is not listed is internal, and that includes every module below these. A record leaves out settings that are at
their defaults, so those of `Sampling` are part of its format.
"""

import argparse
import ast
import importlib
import inspect
import re
import typing

import pytest

import samesay
from samesay.cli import main
from samesay.v1 import inference_pb2 as pb

# A class's line has its constructor, whose parameters are also the fields of a dataclass or a named tuple.
PYTHON = {
    "samesay": """
        AsyncClient(address='127.0.0.1:50051', *, token=None, tls=False, fingerprint=None, timeout=None)
        AsyncClient.__aenter__
        AsyncClient.close()
        AsyncClient.detokenize(tokens)
        AsyncClient.generate(prompts, sampling=None)
        AsyncClient.model_info()
        AsyncClient.score(prompts, *, kv_budget=None, adapter=None, steer=())
        AsyncClient.stream(prompt, sampling=None)
        AsyncClient.tokenize(prompt)
        CheckpointError
        Chunk(*, text, reasoning, reasoning_tokens, tokens, logprobs, sampling_logprobs, top_logprobs, sample, reply)
        Chunk.finish_reason
        Client(address='127.0.0.1:50051', *, token=None, tls=False, fingerprint=None, timeout=None)
        Client.__enter__
        Client.close()
        Client.detokenize(tokens)
        Client.generate(prompts, sampling=None)
        Client.model_info()
        Client.score(prompts, *, kv_budget=None, adapter=None, steer=())
        Client.stream(prompt, sampling=None)
        Client.tokenize(prompt)
        Engine
        Engine.__enter__
        Engine.close()
        Engine.generate(prompts, sampling=None)
        Engine.load_adapter(name, adapter)
        Engine.loglikelihood(pairs, *, kv_budget=None, adapter=None, steer=())
        Engine.release_cache()
        Engine.replay(record, *, processors=(), guard=None)
        Engine.score(prompts, *, kv_budget=None, adapter=None, steer=())
        Engine.stats()
        Engine.stream(prompt, sampling=None)
        Engine.submit(prompt, sampling=None)
        Engine.suggested
        Engine.tokenizer
        Engine.unload_adapter(name)
        Engine.update_weights(params)
        Engine.warm_up()
        EngineError
        Error
        Guard
        Guard.check_prompt(prompt)
        Guard.check_reply(prompt, reply)
        Guard.holdback
        Guard.score(prompt, text)
        Guard.stride
        Handle
        Handle.__iter__
        Handle.cancel()
        Handle.done()
        Handle.result(timeout=None)
        Handle.stream()
        InputError
        Likelihood(*, tokens, logprobs, is_greedy)
        Likelihood.total
        ModelInfo(*, model, fingerprint, identity, vocabulary, max_context, end_tokens, adapters)
        ReplayError
        Reply(*, text, reasoning, reasoning_tokens, tool_calls, tokens, logprobs, sampling_logprobs, top_logprobs,
            prompt_tokens, sample, finish_reason, error, score=None, record)
        Reply.message
        Sampling(*, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, mirostat_tau=None, mirostat_eta=0.1, typical_p=1.0,
            logit_bias=(), repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0, processors=(),
            beams=None, length_penalty=1.0, seed=None, n=1, first_sample=0, max_tokens=256, min_tokens=0, stop=(),
            stop_tokens=(), ignore_eos=False, top_logprobs=0, json_schema=None, regex=None, choices=None, grammar=None,
            leading_space=None, tools=(), tool_choice='auto', tool_format=None, thinking_budget=None,
            thinking_markers=None, guard=None, kv_budget=None, truncate=False, adapter=None, steer=(), cache_salt=None,
            continue_final_message=False, template_args=None, allow_control_tokens=False)
        ServerError(message, code='UNKNOWN')
        Stats(*, total_pages, used_pages, cached_pages, free_pages, cache_bytes, running, waiting, steps, overlaps,
            computed_tokens, generated_tokens, cached_tokens, preemptions, evictions, drafted_tokens, accepted_tokens,
            compilations)
        Steer(layer, vector)
        Suggested(*, settings, unapplied)
        Suggested.of(loaded)
        Suggested.sampling(**settings)
        Suggested.warning
        ToolCall(*, id, name, arguments)
        Vote(*, answer, reply, counts, abstained)
        __version__
        best_of(replies, score=None)
        cache
        decode
        lab
        load(model, *, revision=None, dtype=None, quant=None, kv_quant=None, draft=None, draft_quant=None,
            draft_tokens=None, draft_vocabulary=None, mesh=None, invariant=True, page_size=16, num_pages=None,
            memory_share=None, max_batch=64, max_step_tokens=512, max_context=None, prefix_cache=True)
        model
        quant
        vote(replies, extract=...)
    """,
    "samesay.model": """
        Adapter(weights, scales)
        Adapter.fingerprint()
        Adapter.load(source, *, revision=None)
        Adapter.new(model, key, *, rank=16, alpha=None, targets=None)
        Adapter.save(folder, *, base_model=None)
        CausalLM(config, blocks, norm)
        CausalLM.architectures
        CausalLM.dtype
        CausalLM.embed(tokens, step)
        CausalLM.embedding_name
        CausalLM.empty_cache(num_pages, page_size=16, kv_quant=None)
        CausalLM.end_tokens
        CausalLM.head_name
        CausalLM.is_spare(tensor)
        CausalLM.kernels
        CausalLM.layer_inputs(tokens, x, step)
        CausalLM.__call__(tokens, **options)
        CausalLM.logits(x, step)
        CausalLM.mesh
        CausalLM.module_name(name)
        CausalLM.multi_token_head()
        CausalLM.owners
        CausalLM.read_config(fields)
        CausalLM.tensor_name(stored)
        Config(vocabulary, hidden, intermediate, layers, heads, kv_heads, head_dim, context, norm_epsilon, rope, tied,
            attention_bias, mlp_bias, family='llama', windows=(), local_rope=None, query_scale=None, attention_cap=None,
            logit_cap=None, experts=0, experts_used=0, expert_width=0, normalised_routing=False, dense_layers=(),
            unrotated_layers=(), stated_context=None, longrope=False)
        Config.read(fields, *, partial_rope=False)
        Config.with_experts(fields, width)
        Config.with_windows(fields, slides)
        Fields
        Fields.count(name, default=None, most=2147483647)
        Fields.flag(name, default)
        Fields.get(name)
        Fields.natural(name, default=None)
        Fields.number(name, default=None)
        Fields.or_else(**defaults)
        Fields.replaced(**values)
        Fields.require(name, *implemented)
        Fields.section(name)
        Fields.source
        Fields.text(name, default=None)
        Fields.token_ids(name)
        Pretrained
        Pretrained.end_tokens
        Pretrained.fingerprint
        Pretrained.generation_config
        Pretrained.model
        Pretrained.quant
        Pretrained.recipe
        Pretrained.tokenizer
        Tokenizer
        Tokenizer.decode(tokens)
        Tokenizer.encode(text)
        Tokenizer.encode_chat(messages, *, tools=(), tool_format=None, reply=True, now=None,
            continue_final_message=False, template_args=None, allow_control_tokens=False)
        Tokenizer.end_token
        Tokenizer.start_token
        Activations(residual, attention, mlp)
        activations(model, tokens, *, lengths=None, mask=None, patch=None, kv_quant=None)
        adapt(model, adapter)
        export(loaded, folder, *, adapter=None, merge=True, layout=None, shard_gb=5)
        forward(model, cache, batch)
        layers
        load(model, *, revision=None, dtype=None, quant=None, mesh=None, invariant=True, max_context=None)
        logits(model, tokens, *, lengths=None, mask=None, segments=None, max_segments=None, patch=None,
            kv_quant=None, key=None, dropout=None)
        merge(model, adapter)
        quantize(model, quant)
        register(model_type, family)
        save(pretrained, out)
        score(model, tokens, *, lengths=None, mask=None, segments=None, max_segments=None, temperature=None,
            patch=None, kv_quant=None, key=None, dropout=None)
        with_weights(pretrained, params)
    """,
    "samesay.model.layers": """
        MLP(gate_up, down, activation)
        MLP.__call__(x, step, residual=None)
        MLP.named(config, name, activation='swiglu', *, width=None)
        Attention(config, layer, qkv, out, norms=None, *, sinks=None)
        Attention.__call__(x, pages, step, residual=None)
        Attention.named(config, layer, name, *, qkv_bias=False, head_norm=None, sinks=False)
        Attention.project(x, step)
        Attention.spec
        Block(attention_norm, attention, mlp_norm, mlp)
        Block.__call__(x, pages, step)
        ClampedSwiglu(alpha, limit)
        Experts(config, name, parts=('gate_proj', 'up_proj', 'down_proj'), *, router=None, activation='swiglu',
            bias=False, shared=None, fused=None)
        Experts.__call__(x, step, residual=None, routed_by=None)
        Fused(transposed=False, interleaved=False)
        Router(config, name, routing=None, *, bias=False, selection_bias=None, scale=1)
        Router.__call__(x, step, residual=None)
        Router.matrix
        Router.routes(x, step)
        Routing(used, normalised=False, sigmoid=False, groups=1, groups_used=1)
        SharedExpert(config, mlp, gate)
        SharedExpert.__call__(x, step)
        Lent(pages, arrays)
        Linear(inputs, outputs, split, *, bias=False, transposed=False, stack=None, fused=False)
        Linear.__call__(x, step, residual=None)
        Linear.matrix
        MLP.of_two(config, up, down, activation, *, transposed=False)
        Norm(name, width, epsilon, *, centred=False, offset=0)
        Norm.__call__(x, step)
        Page
        Page.shapes(room)
        Room(pages, page_size, storage, kernels, division)
        Slot(tensors, split=None, stack=None, transposed=False, offset=0, stack_name='', fused=False)
        Spec(window=None, page=None, recurrent=False, block=None)
        Split(kind, axes=(), looked_up=False, halves=None)
        States(state, width)
        States.spec
        Units(number, width=1)
        Step
        Step.add(residual, branch, site)
        Step.attend(qkv, pages, scores, sinks=None)
        Step.borrowed
        Step.own(whole, *axes)
        Step.ragged
        Step.recur(rule, x, pages)
        Step.kernels
        Step.layer_input
        Step.live
        Step.positions
        Step.scale(x, factor)
    """,
    "samesay.cache": """
        Batch
        Batch.outputs
        Batch.positions
        Batch.tokens
        KVCache
        Span(tokens, start, pages, outputs=1, evicted=0, adapter=None)
        make_batch(spans, shape=None)
    """,
    "samesay.decode": """
        Drawn(tokens, logprobs, sampling_logprobs, top_tokens, top_logprobs, digest, allowance)
        Draws
        Draws.seed
        Generated(tokens, lengths, logprobs, sampling_logprobs, stopped, failed, steps)
        History(tokens, length, prompt_length)
        Row(sampling, sample, digest, given=-1, tokens=(), prompt_length=0, allowance=None)
        Sampling
        digest(tokens)
        State
        State.failed
        State.lengths
        State.room
        State.tokens
        Steer
        advance(model, state, tokens, *, mask=None)
        draw(logits, state, sampling, key=None)
        generate(model, prompts, sampling, key=None, *, lengths=None, mask=None, draft=None, draft_tokens=4,
            kv_quant=None)
        make_draws(rows, size=None)
        prefill(model, prompts, *, room=256, mask=None, lengths=None, kv_quant=None, steer=())
        rewind(state, count)
        step(model, cache, batch, draws)
        take(state, rows)
    """,
    "samesay.quant": """
        Matrix
        Matrix.form
        Matrix.from_rows(form, rows, inputs, order=None)
        Matrix.laid_out(layout)
        Matrix.multiply(kernels, x, live, residual=None)
        Matrix.shape
        Matrix.take(outputs)
        Matrix.to_rows()
        quantize(matrix, form, *, bits=4)
    """,
    "samesay.lab": """
        Accuracy(*, weights, style, strategy, questions, correct, interval, answers, cut_short, prompt_tokens,
            reply_tokens)
        Accuracy.accuracy
        Evaluation(*, variant, tokens, perplexity, kl, top1, ece, reliability, weight_bytes, cache_bytes,
            tokens_per_second)
        Explanation(*, same, differences, position, shared, sides, causes, verdict, notes)
        Gptq(*, text=None, window=512, windows=64, damping=0.1, act_order=True, correct_drift=True,
            int8_share=0.025, seed=None)
        Inspection(*, prompt, reply, pieces, position, candidates, stages, texts, lens=...)
        Probe(*, strategy, replies, counts, agreement, repetition, entropy, logprob, lengths)
        Probe.distinct
        Question(question, answer)
        Recall(*, variant, window, facts, recalled, by_depth, logprob, cache_bytes)
        Trained(*, adapter, steps, seed, loss_before, loss_after)
        Training(*, rank=16, alpha=None, targets=None, learning_rate=0.0002, weight_decay=0.0, dropout=0.0, epochs=None,
            steps=None, batch_size=4, accumulation=1, max_length=512, seed=None, save_every=50)
        Variant(*, model=None, dtype=None, quant=None, kv_quant=None, kv_budget=None, keep=None)
        Variant.label
        evaluate(model, text, variants, *, revision=None, dtype=None, window=512, windows=8)
        evaluate_recall(model, text, variants, *, revision=None, dtype=None, window=2048, windows=5)
        evaluate_task(engine, questions, strategies, *, styles=('plain', 'few-shot', 'chain-of-thought'), shots=4,
            extract=None)
        explain(a, b, models=(), *, adapters=())
        finetune(model, data, out, training=None, *, held_out=None, quant=None, revision=None, dtype=None, mesh=None,
            format=None, encoding=None)
        inspect(engine, prompt, sampling=None, *, position=0, top=8, lens=False)
        plot(found, path)
        probe(engine, prompt, strategies, *, seeds=16)
        quantize(model, quant='int4', *, bits=None, gptq=None, revision=None, dtype=None)
        read_questions(path, *, encoding=None)
    """,
}

# What the lab's results hold lists of.
PARTS = """
    Difference(*, kind, detail, effect=None, position=None, untried=None)
    Layer(*, blocks, top, probability, rank)
    Side(*, tokens, logprobs, reproduced, token=None, text=None, probability=None, rival_probability=None, margin=None)
    Stage(*, name, kept, entropy, probabilities)
"""

# Members that have no underscore only because other modules of samesay use them. They may change or go.
INTERNAL = {
    "Attention": "attend sinks normed rotate still OUT QKV head_dim key_norm query_norm rope scores out qkv",
    "Batch": """__init__ adapters clashing evicted features live_outputs live_tokens output_lengths owners ragged
        steerer steering""",
    "State": "__init__ cache config holding limits page_table peaks prompt_lengths sampler steering vocabulary",
    "CausalLM": """blank cache_bytes_per_token cache_shapes division embedding groups head hidden
        page_shapes pool_shapes shortlist specs step_of storage""",
    "Config": "most_context reaching identity ropes head_sizes",
    "Draws": "__init__ digest edits filters given mirostat sample top_logprobs",
    "Engine": "__init__",
    "Experts": "down gate_up interleaved",
    "Fields": "numbers __init__ read values",
    "Handle": "__init__",
    "KVCache": "__init__ balances bits groups layers nbytes page_size zeros",
    "Lent": "without_pages",
    "Linear": "by_expert lora site weight",
    "Matrix": """__init__ added_by all_outputs arrays beside_outputs group joined layout mapped multiply_by order stack
        whole_inputs whole_outputs widths""",
    "Norm": "bias weight",
    "Page": "__init__",
    "Pretrained": "__init__ companions first_provenance former_end_tokens provenance",
    "Router": "by_expert factor lora site split weight",
    "Row": "settings",
    "Sampling": "changed check_vocabulary",
    "Slot": "apart own_shape shape stored",
    "Spec": "first_place held_places oldest",
    "Split": "layout quantised sensitive",
    "States": "shapes",
    "Stats": "of",
    "Step": """__init__ adapters angles balance devices dropout dropped in_group joined kv_heads recent_table
        with_heads""",
    "Tokenizer": """__init__ chat_excerpt
        chat_fingerprint difference encode_plainly encoding fingerprint former_end_token former_fingerprint id_of read
        shows_date sources special_tokens template thinking_markers token_bytes tool_format whole_text""",
    "Units": "cut",
    "Variant": "budget cache_bytes",
}

SOURCE = "--model --revision --dtype"
MODEL = f"{SOURCE} --quant --kv-quant --mesh --invariant --no-invariant"
DRAFT = "--draft --draft-quant --draft-tokens --draft-vocabulary"
LIMITS = """--page-size --num-pages --memory-share --max-batch --max-step-tokens --max-context --prefix-cache
    --no-prefix-cache"""
ENGINE = f"{MODEL} {DRAFT} {LIMITS}"
PROMPT = "PROMPT --raw --messages --tokens --system"
PROCESSES = "--distributed --coordinator --process"
SETTINGS = """--temperature --top-k --top-p --min-p --mirostat-tau --mirostat-eta --typical-p --logit-bias
    --repetition-penalty --frequency-penalty --presence-penalty --length-penalty --seed --max-tokens --min-tokens --stop
    --stop-tokens --ignore-eos --json-schema --regex --choices --grammar --tools --tool-choice --tool-format
    --leading-space --no-leading-space
    --thinking-budget --thinking-markers --kv-budget --truncate --adapter --cache-salt --template-args
    --allow-control-tokens --continue-final-message --steer"""
ONE_SAMPLE = f"{SETTINGS} --beams --first-sample"
SAMPLES = f"{ONE_SAMPLE} --n --top-logprobs"
COMMANDS = {
    "generate": f"{PROMPT} --json --best --vote {ENGINE} {SAMPLES}",
    "chat": f"--system --stats {ENGINE} {ONE_SAMPLE.replace('--continue-final-message', '')}",
    "batch": f"""INPUT OUTPUT --chat --system --date --format --encoding --shard --force --load-adapter
        --prompt-column --template
        {ENGINE} {SAMPLES} {PROCESSES}""",
    "serve": f"""--host --port --metrics-port --record-log --max-queue --drain-seconds --no-warm-up --token-file
        --http-port --served-model-name --tls-cert --tls-key --load-adapter {ENGINE} {PROCESSES}""",
    "replay": f"FILE --id --line --sample --json --load-adapter {MODEL} {LIMITS}",
    "check": f"--seed --speed --shape --only --seconds --out {MODEL} {DRAFT}",
    "quantize": """MODEL OUT --quant --bits --revision --dtype --calibration --window --windows --damping --act-order
        --no-act-order --no-gptq --seed --correct-drift --no-correct-drift --int8-share""",
    "info": "MODEL --revision --dtype --max-context --json",
    "export": "MODEL OUT --revision --dtype --quant --layout --adapter --no-merge --shard-gb",
    "finetune": f"""DATA OUT --held-out --quant {SOURCE} --rank --alpha --targets --learning-rate --weight-decay
        --dropout --epochs --steps --batch-size --accumulation --max-length --seed --save-every --mesh --format
        --encoding""",
    "eval": f"""FILE --task --config --plot --json --recall --window --windows --strategy --style --shots --extract
        --encoding
        {SOURCE} {SETTINGS}""",
    "inspect": f"""{PROMPT} --id --line --sample --load-adapter --position --top --lens --html --plot --json
        {ENGINE} {ONE_SAMPLE}""",
    "probe": f"{PROMPT} --seeds --strategy --sweep --plot --json {ENGINE} {ONE_SAMPLE}",
    "explain": "FIRST SECOND --id --line --sample --model --load-adapter --no-run --plot --json",
}

METHODS = """
    samesay.v1.Inference.Generate(GenerateRequest) GenerateResponse
    samesay.v1.Inference.GenerateStream(GenerateRequest) stream GenerateChunk
    samesay.v1.Inference.Score(ScoreRequest) ScoreResponse
    samesay.v1.Inference.Tokenize(TokenizeRequest) TokenizeResponse
    samesay.v1.Inference.Detokenize(DetokenizeRequest) DetokenizeResponse
    samesay.v1.Inference.GetModelInfo(GetModelInfoRequest) ModelInfo
"""
MESSAGES = """
    Message: role=1 content=2 name=3 tool_calls=4 tool_call_id=5 reasoning_content=6
    ToolCall: id=1 name=2 arguments=3
    Markers: opening=1 closing=2
    Sampling: temperature=1 top_k=2 top_p=3 min_p=4 mirostat_tau=5 mirostat_eta=6 typical_p=7 logit_bias=8
        repetition_penalty=9 frequency_penalty=10 presence_penalty=11 beams=12 length_penalty=13 seed=14 n=15
        first_sample=16 max_tokens=17 min_tokens=18 stop=19 stop_tokens=20 ignore_eos=21 top_logprobs=22 kv_budget=23
        truncate=24 adapter=25 json_schema=26 regex=27 choices=28 grammar=29 tools=30 tool_choice=31 tool_format=32
        thinking_budget=33 thinking_markers=34 cache_salt=35 continue_final_message=36 template_args=37
        allow_control_tokens=38 steer=39 leading_space=40
    Steer: layer=1 vector=2
    GenerateRequest: prompt=1 messages=2 prompt_tokens=3 sampling=4 fingerprint=5
    TopLogprobs: tokens=1 logprobs=2
    Completion: text=1 tokens=2 logprobs=3 sampling_logprobs=4 top_logprobs=5 sample=6 finish_reason=7 error=8 record=9
        reasoning=10 reasoning_tokens=11 tool_calls=12
    Usage: prompt_tokens=1 completion_tokens=2 reasoning_tokens=3
    Timings: queue_seconds=1 first_token_seconds=2 per_token_seconds=3
    GenerateResponse: completions=1 usage=2 timings=3 fingerprint=4
    GenerateChunk: text=1 tokens=2 logprobs=3 sampling_logprobs=4 top_logprobs=5 sample=6 completion=7 usage=8 timings=9
        fingerprint=10 reasoning=11 reasoning_tokens=12
    ScoreRequest: prompt=1 messages=2 prompt_tokens=3 kv_budget=4 fingerprint=5 adapter=6 steer=7
    ScoreResponse: tokens=1 logprobs=2 fingerprint=3
    TokenizeRequest: text=1 messages=2 fingerprint=3
    TokenizeResponse: tokens=1
    DetokenizeRequest: tokens=1 fingerprint=2
    DetokenizeResponse: text=1
    GetModelInfoRequest:
    ModelInfo: model=1 fingerprint=2 identity=3 vocabulary=4 max_context=5 end_tokens=6 limits=7 adapters=8
    Limits: max_message_bytes=1 max_queue=2 max_n=3 max_stops=4 max_stop_length=5 max_biases=6 max_logprobs=7
        max_batch=8
"""

PROTOCOLS = "__enter__", "__aenter__", "__iter__", "__call__"


def lines(listing):
    """One that is indented further goes on from the line before."""
    return set(re.sub(r"\n +", " ", inspect.cleandoc(listing)).splitlines())


def signature(function):
    """With no annotations, and with only those defaults that are plain values."""
    whole, parameters = inspect.signature(function), []
    for x in whole.parameters.values():
        is_plain = x.default is x.empty or isinstance(x.default, int | float | str | tuple | None)
        if x.name != "self":
            parameters.append(x.replace(annotation=x.empty, default=x.default if is_plain else ...))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def members(kind):
    """Those that samesay's own classes define, or set on an instance."""
    names = set()
    for base in (base for base in kind.__mro__ if base.__module__.startswith("samesay")):
        names |= {*vars(base), *inspect.get_annotations(base)}
        for node in ast.walk(ast.parse(inspect.getsource(base))):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                names.add(node.attr)
    return {name for name in names if not name.startswith("_") or name in PROTOCOLS}


def described(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
        return
    internal = INTERNAL.get(name, "").split()
    constructor = value.__new__ if issubclass(value, tuple) else value.__init__
    if "__init__" in internal or not inspect.isfunction(constructor):
        yield name
        fields = ()
    else:
        yield name + signature(value if issubclass(value, tuple) else constructor)
        fields = inspect.signature(constructor).parameters
    for member in sorted(members(value) - {*internal, *fields}):
        is_method = callable(found := getattr(value, member, None)) and member not in PROTOCOLS[:-1]
        yield f"{name}.{member}" + (signature(found) if is_method else "")


def surface(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        is_alias = package != "samesay" and getattr(module, name) is getattr(samesay, name, None)
        yield from [name] if is_alias else described(name, getattr(module, name))


@pytest.mark.parametrize("package", PYTHON)
def test_a_package_has_just_these_names_members_and_parameters(package):
    assert set(surface(package)) == lines(PYTHON[package])


def test_the_parts_of_the_labs_results_have_just_these_fields():
    results = [x for name in samesay.lab.__all__ if inspect.isclass(x := getattr(samesay.lab, name))]
    held = {part for x in results for hint in typing.get_type_hints(x).values() for part in typing.get_args(hint)}
    parts = [x for x in held if x is not ... and x.__module__.startswith("samesay.lab")]
    assert {line for x in parts for line in described(x.__name__, x)} == lines(PARTS)


def test_every_error_is_an_error_and_bad_input_is_a_value_error_too():
    assert all(issubclass(getattr(samesay, name), samesay.Error) for name in samesay.__all__ if name.endswith("Error"))
    assert issubclass(samesay.InputError, ValueError)


def test_there_are_just_these_commands():
    assert main._COMMANDS.keys() == COMMANDS.keys()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_just_these_flags_and_these_arguments_in_order(command):
    main._COMMANDS[command].add_arguments(parser := argparse.ArgumentParser(add_help=False))
    words = COMMANDS[command].split()
    assert {flag for action in parser._actions for flag in action.option_strings} == {x for x in words if x[0] == "-"}
    assert [x.dest.upper() for x in parser._actions if not x.option_strings] == [x for x in words if x[0] != "-"]


def test_the_server_has_just_these_methods():
    assert lines(METHODS) == {
        f"{x.full_name}({'stream ' * x.client_streaming}{x.input_type.name}) "
        f"{'stream ' * x.server_streaming}{x.output_type.name}"
        for service in pb.DESCRIPTOR.services_by_name.values()
        for x in service.methods
    }


def test_its_messages_have_just_these_fields_and_numbers():
    assert lines(MESSAGES) == {
        " ".join([f"{name}:", *(f"{field.name}={field.number}" for field in message.fields)])
        for name, message in pb.DESCRIPTOR.message_types_by_name.items()
    }
