"""The server prompts and samples a model as it was trained to be, and says so."""

from reloom.data.templates import plain_template
from reloom.data.templates.plain import RoleTemplate
from tests.generation.models import tokenizer
from tests.serving.servers import EchoEngine, complete, serving


def purpose(client):
    return client.get("/v1/models").json()["data"][0]["reloom"]


def test_a_chat_model_gets_its_own_history_and_settings():
    engine, template = EchoEngine(), RoleTemplate(tokenizer(), system="S", history=3, sampling={"top_k": 20})
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    with serving(engine, template=template, max_tokens=100) as client:
        said = purpose(client)
        answer = client.post("/v1/chat/completions", json={"messages": messages}).json()
        complete(client, "hi", top_k=0)
    assert said.items() >= {"mode": "chat", "system": "S", "history": 3, "max_length": 48}.items()
    assert said["defaults"].items() >= {"temperature": 0.8, "top_k": 20, "top_p": 1, "max_tokens": 100}.items()
    assert answer["choices"][0]["message"]["content"] == "0 | 3 | 4 | 5"
    assert [job.sampling.top_k for job in engine.submitted] == [20, 0]


def test_a_model_of_documents_is_for_text():
    with serving(EchoEngine(), template=plain_template("text", tokenizer())) as client:
        assert purpose(client).items() >= {"mode": "text", "system": None, "history": None}.items()
