"""SFT, then FAAF, then GRPO with a lambda as the reward, in one process.

python examples/sft_faaf_grpo.py
torchrun --nproc-per-node 2 examples/sft_faaf_grpo.py
"""

from pathlib import Path

from datasets import Dataset

import frictive
from frictive.data import samples


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 10, max_new_tokens: int = 32
) -> list[frictive.Run]:
    rows = Dataset.from_json(samples.TRAIN)  # model-written dialogues, each with a better and a worse intervention
    folder = Path("runs/sft-faaf-grpo")

    sft = frictive.train("sft", model=model, data=rows, max_steps=steps, output_dir=folder / "sft")

    faaf = frictive.train("faaf", model=sft.model_dir, data=rows, max_steps=steps, output_dir=folder / "faaf")

    grpo = frictive.train(
        "grpo",
        model=faaf.model_dir,
        data=[{"prompt": row["prompt"]} for row in rows],
        # An intervention should be short, and should ask something.
        reward=lambda completions: [
            ("?" in reply["content"]) - len(reply["content"]) / 200 for (reply,) in completions
        ],
        group_size=4,
        batch_size=2,
        max_new_tokens=max_new_tokens,
        max_steps=steps,
        output_dir=folder / "grpo",
    )
    return [sft, faaf, grpo]


if __name__ == "__main__":
    last = main()[-1]
    print(f"The last step's reward is {last.metrics[-1]['reward']:.2f}, and the model is in {last.model_dir}")
