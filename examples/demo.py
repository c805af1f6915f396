"""Fine-tune distilgpt2 on Python's language reference three times: too little memory, the same guarded, no limit."""

import argparse
import gc
from contextlib import nullcontext

import torch
import transformers
from peft import LoraConfig, get_peft_model
from sample_data import paragraphs

from oomguard import oomguard
from oomguard.testing import limit_memory

MODEL = "distilbert/distilgpt2"
BATCH_SIZE, LENGTH = 12, 48


def load():
    torch.manual_seed(0)
    # Without dropout, so that the runs can be compared digit by digit.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
    )
    model.loss_type = "ForCausalLM"
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True, task_type="CAUSAL_LM")
    return get_peft_model(model, lora).to("cuda" if torch.cuda.is_available() else "cpu").train()


def fine_tune(batches, memory=None, guarded=False):
    gc.collect()  # the last run's model
    model = load()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)

    def train_step(input_ids, attention_mask):
        optimizer.zero_grad()
        labels = input_ids.masked_fill(attention_mask == 0, -100)
        loss = model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    step = oomguard(train_step) if guarded else train_step
    with limit_memory(memory) if memory else nullcontext():
        losses = [step(**batch.to(model.device)) for batch in batches]
    if guarded:
        print(step.guard.summary())
        step.guard.close()
    return losses


def main(args):
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    texts = paragraphs()[: args.steps * BATCH_SIZE]
    batches = [
        tokenizer(texts[at : at + BATCH_SIZE], padding=True, truncation=True, max_length=LENGTH, return_tensors="pt")
        for at in range(0, len(texts), BATCH_SIZE)
    ]
    card = f"a GPU capped at {args.memory}" if torch.cuda.is_available() else f"a simulated card of {args.memory}"

    print(f"1. Unguarded, on {card}", flush=True)
    try:
        fine_tune(batches, args.memory)
    except torch.OutOfMemoryError as error:
        print(f"It died: {error}")
    else:
        print("It fitted, so the guard will have nothing to do. Try a smaller --memory.")

    print("\n2. The same step under @oomguard, on the same card", flush=True)
    guarded = fine_tune(batches, args.memory, guarded=True)

    print("\n3. Unguarded, with no limit", flush=True)
    unlimited = fine_tune(batches)

    print(f"\n{'step':>4}  {'guarded':>9}  {'no limit':>9}  {'difference':>10}")
    for step, (ours, theirs) in enumerate(zip(guarded, unlimited, strict=True)):
        print(f"{step:>4}  {ours:9.5f}  {theirs:9.5f}  {abs(ours - theirs):10.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--memory", default="600MiB", help="the size of the card to rehearse")
    main(parser.parse_args())
