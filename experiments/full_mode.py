"""The optimizer study of Poulos 2024, in full mode: which optimizer is best when all its hyperparameters are tuned?

python experiments/full_mode.py --dry-run
python experiments/full_mode.py --smoke
ray submit cluster/tpu.yaml experiments/full_mode.py --start --tmux
"""

import raybench

if __name__ == "__main__":
    raybench.main(
        "optimizer-study",
        {"name": "full-mode", "modes": ["full"]},
        variants=[raybench.SMOKE, raybench.POULOS_2024],
    )
