"""Tune a model, then call it with the winner's options.

python examples/from_python.py MODEL [TRIALS]
"""

import sys
from pathlib import Path

import ollama

import tuner

model, trials = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 20
prompt = "Explain the following code:\n\n" + Path(__file__).with_name("snippet.txt").read_text()

# The quick space keeps the weights, so without server changes the winner is only options.
result = tuner.tune(
    model=model, prompt=prompt, answer_tokens=32, space="quick", server_changes=False, trials=trials
)
print(f"{result.verdict}: {result.speedup.ratio:.2f} times as fast")

options = {change.knob: change.after for change in result.changes}
print(ollama.generate(model, prompt, options=options | {"num_predict": 32}).response)
