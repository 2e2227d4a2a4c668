"""Resumable downloads of dataset files. A target path is created only when its content is complete."""

import ast
import shutil
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import requests

from detinfuse.tools.prepare.catalog import MM_VET_SCORER_URL, DatasetPart
from detinfuse.tools.prepare.verification import find_missing_parts
from detinfuse.utils import InputError, ProgressBar, track_progress
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.files import write_text

MEGABYTE = 1 << 20
CHUNK_BYTES = 1 << 16
TIMEOUT_SECONDS = 60


def download_missing_parts(dataset_names: Sequence[str], data_root: Path, mirror_url: str | None) -> None:
    """Download and extract the missing parts of the named datasets that have a public URL.

    Args:
        mirror_url: A server that has each file at MIRROR/HOST/PATH, the layout of `wget --mirror`.
    """
    parts = dict.fromkeys(
        part for name in dataset_names for part in find_missing_parts(name, data_root) if part.is_public
    )
    download_paths = {_fetch_part(part, data_root, mirror_url) for part in parts}
    # One archive can contain several parts, so archives are deleted only after all parts are extracted.
    for path in download_paths:
        path.unlink(missing_ok=True)


def _fetch_part(part: DatasetPart, data_root: Path, mirror_url: str | None) -> Path:
    """Create the target of `part`, and return the path to which its source was downloaded."""
    url = part.source
    if mirror_url:
        url = f"{mirror_url.rstrip('/')}/{url.partition('://')[2]}"
    download_path = _download_file(url, data_root / "downloads")
    target_path = data_root / part.target
    target_path.parent.mkdir(parents=True, exist_ok=True)
    if part.archive_member is not None:
        _extract_member(download_path, part.archive_member, target_path)
    elif part.source == MM_VET_SCORER_URL:
        write_text(target_path, _extract_grading_prompt(download_path))
    else:
        shutil.move(download_path, target_path)
    return download_path


def _download_file(url: str, directory: Path) -> Path:
    """Download `url` into `directory`, resuming a partial download, and return the file's path."""
    path = directory / f"{compute_fingerprint(url)[:8]}-{url.rpartition('/')[2]}"
    if path.exists():
        return path
    partial_path = path.with_name(f"{path.name}.partial")
    # Holds the ETag or Last-Modified header of the response from which the partial file was written.
    version_path = path.with_name(f"{path.name}.version")
    offset = partial_path.stat().st_size if partial_path.exists() and version_path.exists() else 0
    headers = {"Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
        version = version_path.read_text()
        if version:
            # If the file has changed on the server, the response is then the entire new file.
            headers["If-Range"] = version
    try:
        with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            if offset and response.status_code == requests.codes.range_not_satisfiable:
                partial_path.unlink()
                return _download_file(url, directory)
            response.raise_for_status()
            if response.status_code != requests.codes.partial_content:
                offset = 0
            write_text(version_path, response.headers.get("ETag") or response.headers.get("Last-Modified") or "")
            total_bytes = offset + int(response.headers.get("Content-Length", 0))
            reported_megabytes = offset // MEGABYTE
            progress_bar = ProgressBar(f"Downloading {url} (MB)", total_bytes // MEGABYTE, reported_megabytes)
            with progress_bar, partial_path.open("ab" if offset else "wb") as file:
                for chunk in response.iter_content(CHUNK_BYTES):
                    file.write(chunk)
                    written_megabytes = file.tell() // MEGABYTE
                    progress_bar.advance(written_megabytes - reported_megabytes)
                    reported_megabytes = written_megabytes
    except requests.RequestException as error:
        raise InputError(
            f"{url}: the download failed ({type(error).__name__}: {str(error)[:200]}). Repeat the command to resume it"
        ) from None
    version_path.unlink()
    return partial_path.replace(path)


def _extract_member(archive_path: Path, member_name: str, target_path: Path) -> None:
    """Extract the file or directory `member_name`, at any depth in a zip file, as `target_path`. "" extracts all."""
    temporary_directory = target_path.with_name(f".{target_path.name}.unpacking")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    try:
        with zipfile.ZipFile(archive_path) as archive:
            names = [name for name in archive.namelist() if {"..", "__MACOSX"}.isdisjoint(name.split("/"))]
            if member_name:
                names = [name for name in names if member_name in PurePosixPath(name).parts]
            if not names:
                raise InputError(f"{archive_path}: the archive does not contain {member_name or 'any file'}")
            # `extract` sanitizes each name, so nothing is written outside the directory.
            for name in track_progress(names, f"Extracting {target_path.name}", len(names)):
                archive.extract(name, temporary_directory)
    except (zipfile.BadZipFile, zlib.error) as error:
        archive_path.unlink()
        raise InputError(
            f"{archive_path}: the archive is corrupt ({error}) and was deleted. Repeat the command to download it again"
        ) from None
    extracted_path = next(temporary_directory.rglob(member_name)) if member_name else temporary_directory
    extracted_path.replace(target_path)
    shutil.rmtree(temporary_directory, ignore_errors=True)


def _extract_grading_prompt(script_path: Path) -> str:
    """Return MM-Vet's judge prompt, which is published only as a string literal in its evaluation script.

    The script is parsed and never executed.
    """
    try:
        nodes = list(ast.walk(ast.parse(script_path.read_bytes())))
    except SyntaxError:
        nodes = []
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and "| Correctness" in node.value:
            return node.value
    raise InputError(f"{script_path}: this file does not contain MM-Vet's grading prompt")
