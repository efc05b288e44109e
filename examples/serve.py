"""Call the bundle of layer.py where only NumPy is installed.

PYTHONPATH=FOLDER/bundle python examples/serve.py
"""

import bundle
import numpy as np

rng = np.random.default_rng(0)
src = rng.standard_normal((100, 256), np.float32)
wei = rng.standard_normal((256, 300), np.float32)
bia = rng.standard_normal(300, np.float32)

bundle.self_check()
layer = bundle.kernel("matmul --bia-dt=f32 --attr-post-ops=relu 100x256:256x300")
dst = layer.bind(wei=wei, bia=bia)(src=src)
np.testing.assert_allclose(dst, np.maximum(src.astype(np.float64) @ wei + bia, 0), atol=1e-3)
print(f"right on {layer.target} ({layer.match})")
