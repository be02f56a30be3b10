"""Fine-tune DistilGPT2 with transformers' Trainer, and send its gradients in 8 bits, then 5.

pip install transformers accelerate
torchrun --nproc-per-node 2 examples/trainer.py [--text FILE] [--steps 20] [--output FOLDER]

The first run downloads about 350 MB from Hugging Face. The default text is some Python source.
"""

import argparse
import sysconfig
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import qcomm

MODEL, CONTEXT = "distilbert/distilgpt2", 32

parser = argparse.ArgumentParser()
parser.add_argument("--text", type=Path, default=Path(sysconfig.get_path("stdlib"), "argparse.py"))
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", help="a folder for checkpoints")
args = parser.parse_args()

text = " ".join(args.text.read_text("utf-8-sig").split())
tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
if len(tokens) < 16 * CONTEXT:
    parser.error(f"{args.text} has {len(tokens)} tokens; give a text of {16 * CONTEXT} or more")
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]
training, held_out = rows[:-4], rows[-4:]

options = TrainingArguments(
    args.output or tempfile.gettempdir(),
    max_steps=args.steps,
    per_device_train_batch_size=2,
    save_strategy="steps" if args.output else "no",
    eval_on_start=True,
    ddp_find_unused_parameters=False,
    use_cpu=not torch.cuda.is_available(),
)
model = AutoModelForCausalLM.from_pretrained(MODEL)
trainer = Trainer(model, options, train_dataset=training, eval_dataset=held_out)
compression = qcomm.integrations.transformers.compress_trainer(trainer)

trainer.train()
before, after = trainer.state.log_history[0]["eval_loss"], trainer.evaluate()["eval_loss"]

if trainer.is_world_process_zero():
    state = compression.state
    print(f"held-out loss {before:.3f} -> {after:.3f}")
    print(f"sent {state.bytes_sent:,} bytes and saved {state.bytes_saved:,} against bf16")
trainer.accelerator.end_training()
