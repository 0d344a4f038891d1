"""Teaches a tiny model the capitals of a few countries. Run it as: python train_in_python.py FOLDER"""

import sys

import reloom

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}
records = [{"context": f"Capital of {country}?", "response": city} for country, city in CAPITALS.items()]


class StopWhenLearnt(reloom.Callback):
    def on_evaluation(self, status, metrics):
        if metrics["val_loss"] < 0.05:
            status.stop()


run = reloom.train(
    sys.argv[1],
    config="gpt2",
    train=records,
    val=records,
    steps=500,
    eval_every=25,
    max_length=32,
    gin=["sizes.n_layers = 1", "sizes.d_model = 32", "run.learning_rate = 0.01", "run.warmup_steps = 10"],
    callbacks=[StopWhenLearnt()],
)
print(f"Stopped at step {run.step}.")
print(run.model.chat([{"role": "user", "content": "Capital of Peru?"}], temperature=0).text)
print(run.model.evaluate(answers=True)["exact_match"])
run.model.export(f"{sys.argv[1]}-bundle")
