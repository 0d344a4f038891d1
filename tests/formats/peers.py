"""Scripts for `transformers` and `peft`, which run where Reloom cannot be imported."""

from tests.formats.samples import run_without

_SHARED = """
import numpy, os, pathlib, peft, torch, transformers
torch.manual_seed(0)

def class_for(model_type):
    return transformers.AutoModelForImageTextToText if model_type == "mistral3" else transformers.AutoModelForCausalLM

def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None  # Only it has soft caps.
    auto = class_for(config.model_type)
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention, output_loading_info=True)

def record(model, case):
    with torch.no_grad():
        numpy.save(case["logits"], model.eval()(torch.tensor([case["ids"]])).logits[0].numpy())

def enliven(model):
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data += (0.3 if weight.ndim == 1 else 0.15) * torch.randn_like(weight)
"""
_MAKE = """
for case in request:
    if "lora" in case:
        model = peft.get_peft_model(load(case["base"])[0], peft.LoraConfig(task_type="CAUSAL_LM", **case["lora"]))
        enliven(model)
        model.save_pretrained(case["folder"])
    else:
        given = json.dumps(case["config"])
        auto = transformers.AutoModelForImageTextToText if "text_config" in given else transformers.AutoModelForCausalLM
        model = auto.from_config(transformers.AutoConfig.for_model(**case["config"]))
        enliven(model)
        model.to(getattr(torch, case["dtype"])).save_pretrained(case["folder"], max_shard_size=case["shard"])
        if case["as_given"]:  # With the older spellings, and without the defaults.
            pathlib.Path(case["folder"], "config.json").write_text(given)
        model = load(case["folder"])[0]
    record(model, case)
    if "more" in case:
        ids = torch.tensor([case["ids"]])
        torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="sum").backward()
        greedy = model.generate(ids[:, :11], do_sample=False, max_new_tokens=30, eos_token_id=None, pad_token_id=0)
        grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        with torch.no_grad():
            numpy.savez(case["more"], greedy=greedy[0], long=model(ids.repeat(1, 3)).logits[0], **grads)
answer = None
"""
_READ = """
answer = []
for case in request:
    if pathlib.Path(case["folder"], "base").is_dir():
        model, report = load(case["folder"] + "/base")
        model = peft.PeftModel.from_pretrained(model, case["folder"])
    elif "base" in case:
        model, report = peft.PeftModel.from_pretrained(load(case["base"])[0], case["folder"]), {}
    elif case.get("is_adapter"):
        os.chdir(case["bases"])
        model, report = peft.AutoPeftModelForCausalLM.from_pretrained(case["folder"], dtype=torch.float32), {}
    else:
        model, report = load(case["folder"])
    record(model, case)
    tokenizer = transformers.AutoTokenizer.from_pretrained(case["folder"])
    inputs = tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**inputs, do_sample=False, max_new_tokens=case["new_tokens"]) if case["new_tokens"] else None
    prompt = inputs["input_ids"][0].tolist()
    answer.append({
        "problems": [str(name) for names in report.values() for name in names],
        "prompt": prompt,
        "new": [] if new is None else new[0, len(prompt) :].tolist(),
    })
    if "float64" in case:
        record(model.double(), case | {"logits": case["float64"]})
"""
_ABSENT = ["reloom", "trax", "jax", "tensorflow"]


def make(cases):
    """Saves a random model or adapter for each case, and its logits. With `more`, gradients and greedy ids too."""
    run_without(_ABSENT, _SHARED + _MAKE, cases)


def read(cases):
    """Loads each export, saves its logits, and answers its messages."""
    return run_without(_ABSENT, _SHARED + _READ, cases)
