"""Is tuning the learning rate enough? Five optimizers in three modes, with a small LSTM on the synthetic corpus.

python experiments/modes_synthetic.py --dry-run
"""

import raybench

if __name__ == "__main__":
    raybench.main(
        "quickstart",
        {
            "name": "modes-synthetic",
            "optimizers": ["sgd", "sgdm", "adam", "adamw", "nadam"],
            "modes": ["default", "basic", "full"],
            "strategies": ["asha"],
            "seeds": [1, 10, 100],
            "train.steps": 144,
            "search.budget": 10,
        },
    )
