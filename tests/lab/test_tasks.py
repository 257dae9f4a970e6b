import json
import re
from collections import Counter

import pytest
import scipy.stats

from samesay import InputError, Sampling, lab
from samesay.lab.questions import answer_in, as_prompt, canonical, is_numeric
from samesay.lab.tasks import wilson

QUESTIONS = [lab.Question(f"Q{i}", i % 2) for i in range(9)]
TWO = [lab.Question("1 + 1, é?", "2"), lab.Question("Où?", "Paris")]


@pytest.mark.parametrize(
    ("text", "known", "right"),
    [
        ("12 + 30 = 42", "42", True),
        ("The answer is 42. Check: 42 - 30 = 12", "42", True),
        ("The answer is 12 + 30 = 42.", "42", True),
        ("So the answer is: **$1,200.50**", "1200.5", True),
        ("3 - 7 = -4", "-4", True),
        ("It is \N{MINUS SIGN}4.", "-4", True),
        ("The answer is -4", "4", False),
        ("7-4", "-4", False),
        ("The answer is .5", "0.5", True),
        ("The answer is **-4**", "-4", True),
        ("42 is wrong; it is 420", "42", False),
        ("9007199254740993", "9007199254740992", False),
        ("Let me see.\nThe answer is PARIS.", "Paris", True),
        ("Hm.\n paris ", "Paris", True),
        ("Not Paris", "Paris", False),
        ("The answer is 5. No wait, the answer is 7.", "7", True),
        ("Answer: The answer is Paris.", "Paris", True),
        ("The answer isn't 5; it is 7", "7", True),
        ("The answer is -$5", "-5", True),
        ("The answer is 3/4.", "3", False),
        ("The answer is 3/4.", "0.75", True),
        ("The answer is 3/0.", "3", False),
        ("The answer is [1, 2]", "[1, 2]", True),
        ("The answer is 0.00001", lab.Question("?", 1e-5).answer, True),
        ("**Answer**:\n\\boxed{Paris}", "Paris", True),
        ("", "0", False),
        ("The answer is 0.00001", "1e-05", True),
        ("The answer is 1e-05", "1E-05", True),
        ("The answer is 1e-05", "1", False),
        ("So 1e-05", "5", False),
        ("The answer is 2e3 / 4 = 500", "500", True),
        ("The answer is $1.2 \\times 10^{-3}$", "0.0012", True),
        ("The answer is 1e999999999999", "10e999999999998", True),
        ("The answer is 1e" + "9" * 50, "1", False),
        ("It is 5", "+5", True),
        ("It is -0.0", "0", True),
        ("It is 1200", "1 200", True),
        ("The answer is 1\N{NARROW NO-BREAK SPACE}200,5", "1'200.50", True),
        ("The answer is 1 200", "1", False),
        ("The answer is 1.200.000", "1,200,000", True),
        ("The answer is 1200.5", "1.200,50 €", True),
        ("The answer is 125", "0,125", False),
        ("The answer is 0,125", "1/8", True),
        ("The answer is 2,5.", "2", False),
        ("The answer is 2.5", "2,5", True),
        ("The answer is 2.5", "(2,5)", False),
        ("The answer is (2,5).", "(2,5)", True),
        ("The answer is 2,5,7", "2,5,7", True),
        ("Counting 2,5,7", "7", True),
        ("The answer is 5, 200 less", "5", True),
        ("The answer is NaN", lab.Question("?", "'NaN'").answer, True),
    ],
)
def test_marking(text, known, right):
    given = answer_in(text, numeric=is_numeric(known))
    assert (given is not None and canonical(given) == canonical(known)) == right


@pytest.mark.parametrize(("successes", "trials"), [(0, 7), (3, 7), (7, 7), (81, 263)])
def test_the_interval_is_wilsons(successes, trials):
    expected = scipy.stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson(successes, trials) == pytest.approx(tuple(expected))


@pytest.mark.slow
def test_accuracy_and_tokens_are_those_of_the_replies(engine):
    coin = {"choices": ["0", "1"], "temperature": 9}
    strategies = {
        "ones": Sampling(choices=["1"]),
        "vote": Sampling(n=5, **coin),
        "beam": Sampling(beams=3, max_tokens=2),
    }
    results = {(x.style, x.strategy): x for x in lab.evaluate_task(engine, QUESTIONS, strategies, shots=2)}
    assert len(results) == 9
    ones, vote, beam = (results["few-shot", name] for name in strategies)
    assert (ones.weights, ones.questions, ones.correct, ones.reply_tokens, ones.cut_short) == ("float32", 7, 3, 14, 0)
    prompts = [as_prompt(question, "few-shot", QUESTIONS[:2], chat=True) for question in QUESTIONS[2:]]
    assert [message["content"] for message in prompts[0]] == ["Q0", "0", "Q1", "1", "Q2"]
    samples = [engine.generate([prompt], Sampling(seed=0, n=5, **coin)) for prompt in prompts]
    assert vote.answers == [Counter(x.text for x in each).most_common(1)[0][0] for each in samples]
    assert (vote.prompt_tokens, vote.reply_tokens) == (sum(len(each[0].prompt_tokens) for each in samples), 70)
    assert (beam.reply_tokens, beam.cut_short) == (42, 7)
    assert results["plain", "ones"].prompt_tokens < results["chain-of-thought", "ones"].prompt_tokens


@pytest.mark.parametrize("extract", [r"(\d) or", re.compile(r"(\d) or"), lambda text: text[0]])
def test_an_answer_is_extracted_in_any_way_that_a_vote_takes(engine, extract):
    fixed = {"fixed": Sampling(choices=["1 or 0"])}
    [result] = lab.evaluate_task(engine, QUESTIONS[:2], fixed, styles=["plain"], extract=extract)
    assert result.answers == ["1", "1"]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("q.jsonl", "\n".join(json.dumps(vars(x)) for x in TWO).replace('"2"', "2"), "utf-8"),
        ("q.csv", 'question,answer\r\n"1 + 1, é?",2\r\n\r\nOù?,Paris\r\n', "utf-8-sig"),
        ("q.csv", " Answer ;id;QUESTION\n 2 ;1;1 + 1, é?\nParis;2;Où?", "utf-16"),
        ("q.tsv", "prompt\tanswer\n1 + 1, é?\t2\nOù?\tParis\n", "utf-8"),
    ],
)
def test_questions_are_read_from_untidy_files(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert lab.read_questions(tmp_path / name) == TWO


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("question;answer\nA;0,125\nB;2,5\nC;1.2000\nD;1,000E-05\nE;Na", ["0.125", "2.5", "1.2", "0.00001", "na"]),
        ('question,answer\nA,1.200\nB,"1,200"', ["1.2", "1200"]),
        ("Details,Values\nquestion,answer\nA,7", ["7"]),
    ],
)
def test_a_tables_numbers_are_the_ones_meant(tmp_path, text, values):
    (tmp_path / "q.csv").write_text(text)
    assert [canonical(x.answer) for x in lab.read_questions(tmp_path / "q.csv")] == values


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.csv", "question,answer\nA,1\nB,\n", "line 3: .*answer"),
        ("q.csv", "question,result\nA,1\n", "no answer"),
        ("q.jsonl", '{"question": "A", "answer": [1]}', "line 1: the answer must be text"),
        ("q.jsonl", '{"question": "A", "answer": NaN}', "line 1"),
        ("q.jsonl", '{"question": "A", "answer": 1}\n{"question"', "line 2"),
        ("q.csv", "question;answer\nA;1\nB;1.200", "line 3: .*1.200 is ambiguous, since semi.*write 1200 or 1.2000"),
        ("q.csv", "question;answer\nA;-3,142", "line 2: .*write -3142 or -3.1420"),
        ("q.tsv", "question\tanswer\nA\t1,200\nB\t2,5", "line 2: .*since line 3 has a decimal comma"),
        ("q.csv", "question,answer\nA,(1)", r"line 2: the answer is \(1\), .*write 1, or -1"),
        ("q.csv", "question,answer\nA,3.5-", "line 2: the answer is 3.5-, .*put the minus first"),
        ("q.csv", "question,answer\nA,NaN", "line 2: .*missing value"),
        ("q.csv", "question,answer\nA,#DIV/0!", "line 2: .*missing value"),
    ],
)
def test_a_bad_question_is_named_and_not_passed_over(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        lab.read_questions(tmp_path / name)
