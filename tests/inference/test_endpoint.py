import base64
import math
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import pytest

import launch
from frictive.errors import UserError
from frictive.inference.access import Access
from frictive.inference.choices import chosen
from frictive.inference.requests import Answer, Write, asking, mean_rating, rating
from served import evaluate, serving

AB, TEN = ("A", "B"), tuple(map(str, range(1, 11)))


def writes(*texts):
    return [Write(asking(text), 12) for text in texts]


@pytest.mark.parametrize(
    ("reply", "options", "pick"),
    [
        ("B", AB, "B"),
        ("**A**.", AB, "A"),
        ("A is better than a vague one", AB, "A"),
        ("A good remark would be B", AB, None),
        ("A because it is more specific than B", AB, "A"),
        ("A provides a check, unlike B.", AB, None),
        ("Intervention A is vague. Intervention B is better.", AB, None),
        ("It probes more.\n**Answer: B**", AB, "B"),
        ("There is no doubt that they clash.", ("Yes", "No"), None),
        ("I can't rate this without seeing card 7", TEN, None),
        ("8 - good", TEN, "8"),
        ("20g", ("10", "20"), "20"),
        ("B: unlike A, it is specific", AB, "B"),
        ("Both A and B are fine", AB, None),
        ("A tie", AB, None),
        ("10", TEN, "10"),
        ("Score: 8/10", TEN, "8"),
        ("7 out of 10", TEN, "7"),
        ("7.5", TEN, None),
        ("11", TEN, None),
        ("no, they agree", ("Yes", "No"), "No"),
        ("Nobody knows", ("Yes", "No"), None),
        ("I offer $48.", ("Accept", "40", "48"), "48"),
    ],
)
def test_a_reply_counts_only_if_it_commits_to_one_option(reply, options, pick):
    answer = chosen(reply, options, ended=True)
    assert (None if answer.fault else answer.text) == pick


def test_refusals_and_cut_off_replies_are_faults_and_are_not_asked_again():
    replies = {
        "fine": "<think>hmm</think> Hello.",
        "long": {"message": {"content": "Well, I"}, "finish_reason": "length"},
        "no": {"message": {"content": None, "refusal": "I cannot."}},
        "filtered": {"message": {"content": "x"}, "finish_reason": "content_filter"},
        "blank": " ",
        "huge": (400, {"error": {"message": "too much", "code": "context_length_exceeded"}}),
    }
    with serving(lambda call: replies[call["text"]]) as server:
        first, again = (Access(endpoint=server.url).teacher(None).ask(writes(*replies, "fine")) for _ in range(2))
    assert [answer.fault for answer in first] == ["", "cut off", "refused", "refused", "empty", "prompt too long", ""]
    assert first[0].text == "Hello." and again == first
    assert sorted(call["text"] for call in server.calls[len(replies) :]) == ["blank", "huge"]  # a context may grow


def test_a_model_that_talks_instead_of_choosing_is_asked_once_more():
    with serving(lambda call: "Answer: 4" if len(call["messages"]) == 3 else "It is rather good.") as server:
        assert Access(endpoint=server.url).teacher("m").ask([rating("Good?", 5)]) == [Answer("4", (0, 0, 0, 1, 0))]


def test_a_servers_logprobs_make_a_rating_its_expected_value():
    others = [
        {"token": token, "logprob": math.log(p)} for token, p in ((" 4", 0.4), ("4", 0.2), (" 2", 0.2), ("x", 0.2))
    ]
    tokens = [{"token": "Score:", "top_logprobs": []}, {"token": " 4", "top_logprobs": others}]
    with serving(lambda call: {"message": {"content": "Score: 4"}, "logprobs": {"content": tokens}}) as server:
        [answer] = Access(endpoint=server.url).teacher("m").ask([rating("Good?", 5)])
    assert mean_rating(answer) == 3.5 and server.calls[0]["logprobs"]


def test_overload_and_timeouts_are_retried():
    def script(call):
        if len(server.calls) == 2:
            time.sleep(1.5)
        return (429, {}) if len(server.calls) == 1 else str(len(server.calls))

    with serving(script) as server:
        assert Access(endpoint=server.url, timeout=1).teacher("m").ask(writes("x")) == [Answer("3")]


def test_a_rate_limit_is_waited_out_for_over_a_minute_and_an_empty_account_is_not(monkeypatch):
    slept, refusal = [], (429, {})
    monkeypatch.setattr("frictive.servers.client.time.sleep", slept.append)
    with serving(lambda call: "ok" if sum(slept) > 90 and call["text"] == "x" else refusal) as server:
        teacher = Access(endpoint=server.url).teacher("m")
        assert teacher.ask(writes("x")) == [Answer("ok")]
        with pytest.raises(UserError, match="429"):
            teacher.ask(writes("for ever"))
        refusal = (429, {"error": {"code": "insufficient_quota", "message": "Pay first"}})
        slept.clear()
        with pytest.raises(UserError, match="Pay first"):
            teacher.ask(writes("no credit"))
    assert sum(slept) < 20


def test_content_may_be_a_list_and_a_logprob_may_be_null():
    parts = [{"type": "thinking", "thinking": [{"text": "2"}]}, {"type": "text", "text": "Score:"}, {"text": " 4"}]
    others = [{"token": " 4", "logprob": None}, {"token": " 2", "logprob": -3.0}]
    for logprobs in ({"content": [{"token": " 4", "top_logprobs": others}]}, {"content": [None]}, {"content": None}):
        with serving(lambda call, logprobs=logprobs: {"message": {"content": parts}, "logprobs": logprobs}) as server:
            assert Access().agent("m", server.url).ask([rating("Good?", 5)]) == [Answer("4", (0, 0, 0, 1, 0))]


@pytest.mark.parametrize("reply", [(200, []), (200, {"choices": []}), {"message": None}, {"message": {"content": 7}}])
def test_a_reply_that_is_no_chat_completion_is_one_message(reply):
    with serving(lambda call: reply) as server, pytest.raises(UserError, match="its reply has no valid"):
        Access(endpoint=server.url).teacher("m").ask(writes("x"))


def test_a_login_and_the_requests_values_reach_the_server_and_no_file_or_log(capsys):
    with serving(
        lambda call: (
            (403, {"error": {"message": f"{call['a']} {call['headers']}"}}) if call["model"] == "echo" else "Yes"
        )
    ) as server:
        flags = {"endpoint": server.url.replace("//", "//ana:hunter%402@"), "request": '{"a": {"b": "hunter\\"3"}}'}
        evaluate("attribution", limit=1, **flags)
        evaluate("scorer", limit=1, **flags)
        shown = str(capsys.readouterr()) + launch.refusal(capsys, "eval", "scorer", scorer="echo", **flags)
        shown += launch.refusal(capsys, "eval", "scorer", endpoint=f"{server.url}?key=hunter")
        shown += launch.refusal(capsys, "eval", "scorer", "--request", '{"user":', '"hunter"}')
    login = base64.b64encode(b"ana:hunter@2").decode()
    assert server.calls[0]["headers"]["authorization"] == f"Basic {login}" and server.calls[0]["a"] == {"b": 'hunter"3'}
    assert "[private]" in shown and "Basic [key]" in shown and "hunter" not in shown and login not in shown
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]


def test_a_key_given_twice_in_a_request_is_refused():
    with pytest.raises(UserError, match="each key once"):
        Access(request='{"top_p": 0.9, "top_p": 1}')


def test_calls_overlap_up_to_the_bound():
    together, running, most = threading.Barrier(3, timeout=20), set(), []

    def script(call):
        running.add(call["text"])
        together.wait()
        most.append(len(running))
        together.wait()
        running.remove(call["text"])
        return "ok"

    with serving(script) as server:
        Access(endpoint=server.url, concurrency=3).teacher("m").ask(writes(*"abcdefghi"))
    assert max(most) == 3


def test_a_failure_keeps_what_was_paid_for_and_hides_the_key(monkeypatch):
    monkeypatch.setenv("FRICTIVE_API_KEY", "sk-secret")
    broken = {"c"}
    with serving(
        lambda call: (401, {"error": {"message": "bad key sk-secret"}}) if call["text"] in broken else "ok"
    ) as server:
        teacher = Access(endpoint=server.url, concurrency=1).teacher("m")
        with pytest.raises(UserError, match=r"bad key \[key\].*FRICTIVE_API_KEY"):
            teacher.ask(writes(*"abcd"))
        broken.clear()
        teacher.ask(writes(*"abcd"))
    assert [call["text"] for call in server.calls] == list("abccd")


def test_a_key_goes_only_to_its_own_server(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "FRICTIVE_API_KEY"):
        monkeypatch.setenv(name, f"secret {name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret\nauthorization: Bearer secret")
    with serving(lambda call: "ok") as server:
        Access().agent("m", server.url).ask(writes("a"))
        Access(endpoint=server.url).teacher("m").ask(writes("b"))
    assert [[v for v in call["headers"].values() if "secret" in v] for call in server.calls] == [
        [],
        ["Bearer secret FRICTIVE_API_KEY"],
    ]


def test_the_judges_extras_do_not_reach_a_model_under_test():
    with serving(lambda call: "ok") as server:
        access = Access(endpoint=server.url, thinking_tokens=100, request='{"temperature": null}')
        access.teacher("judge").ask(writes("a"))
        access.agent("m", server.url).ask(writes("a"))
    assert [(call["max_tokens"], call.get("temperature")) for call in server.calls] == [(112, None), (12, 0)]


def test_no_server_is_assumed(monkeypatch):
    with serving(lambda call: "ok") as server, pytest.raises(UserError, match="--endpoint"):
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        Access().teacher(None)


@pytest.mark.slow
def test_a_real_server_writes_what_the_local_model_writes(llama):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", llama, "--host=127.0.0.1", f"--port={port}"]
    requests = writes("Which card?", "Is green ten?")
    with subprocess.Popen([*command, "--dtype=float32", "--device=cpu"]) as server:
        try:
            local = Access(precision="fp32").teacher(llama).ask(requests)
            for _ in range(600):
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    assert server.poll() is None
                    time.sleep(0.2)
            *served, choice = (
                Access(endpoint=f"http://127.0.0.1:{port}").teacher(llama).ask([*requests, rating("Good?", 5)])
            )
        finally:
            server.terminate()
    assert served == local and all(answer.text and answer.fault == "cut off" for answer in served)
    assert choice.fault == "cut off"
