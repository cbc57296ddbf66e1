"""The optimizer study of Poulos 2024, in basic mode: which optimizer is best when only its rate is tuned?

python experiments/basic_mode.py --dry-run
python experiments/basic_mode.py --smoke
ray submit cluster/tpu.yaml experiments/basic_mode.py --start --tmux
"""

import raybench

if __name__ == "__main__":
    raybench.main(
        "optimizer-study",
        {"name": "basic-mode", "modes": ["basic"]},
        variants=[raybench.SMOKE, raybench.POULOS_2024],
    )
