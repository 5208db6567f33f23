"""Read handwritten digits with the command: scikit-learn's 8×8 set (Alpaydin and Kaynak, UCI) needs no download."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

digits = load_digits()
Path("runs").mkdir(exist_ok=True)
np.savez("runs/digits.npz", x=digits.images, y=digits.target)
for arguments in (["fit", "runs/digits.npz", "-o", "runs/digits", "--overwrite"], ["inspect", "runs/digits"]):
    subprocess.run([sys.executable, "-m", "pontryagin", *arguments], check=True)
