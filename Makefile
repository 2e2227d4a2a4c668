PYTHON ?= python3
EXTRAS = dev,ocr,yolo,open-set,video,demo,serve,quantization
PYTEST = .venv/bin/python -m pytest -n 2 --dist worksteal

.PHONY: quickstart test test-slow lint

quickstart: .venv/.core
	.venv/bin/python run.py quickstart

test: .venv/.dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.dev
	$(PYTEST) -m slow

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.core: setup.cfg | .venv/bin/python
	.venv/bin/python -m pip install -e .
	touch $@

# The extras bring three builds of OpenCV, which overwrite each other. The headless one goes last: it needs no libGL.
.venv/.dev: setup.cfg | .venv/bin/python
	.venv/bin/python -m pip install -e '.[$(EXTRAS)]'
	.venv/bin/python -m pip install --force-reinstall --no-deps opencv-contrib-python-headless==4.10.0.84
	touch $@ .venv/.core
