"""The real images that scikit-image ships.

This is separate from `environment`, which conftest imports, because speed/gpu_check.py does not install scikit-image.
"""

from pathlib import Path

import skimage

SAMPLE_IMAGES = Path(skimage.__file__).parent / "data"
