import gzip
import hashlib
import struct
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from threading import Thread

import pytest

from skmeta.datasets import fetch_mnist, fetch_omniglot, images
from skmeta.datasets import mnist as _mnist

pytest.importorskip("pooch")
IMAGES, LABELS = "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path.lstrip("/"))
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """A local server with a two-image MNIST, whose checksums replace the real ones."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.files = {
            IMAGES: gzip.compress(struct.pack(">4I2B", 0x803, 2, 1, 1, 50, 60)),
            LABELS: gzip.compress(struct.pack(">2I2B", 0x801, 2, 7, 2)),
        }
        monkeypatch.setitem(_mnist._CHECKSUMS, "test", checksums(server.files))
        url = f"http://127.0.0.1:{server.server_port}/"
        server.options = {"base_url": url, "data_home": tmp_path}
        thread = Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def checksums(files):
    return {name: hashlib.md5(content).hexdigest() for name, content in files.items()}


@pytest.mark.parametrize("is_terminal", [True, False])
def test_files_are_downloaded_once_with_a_bar_in_a_terminal(
    mirror, is_terminal, capsys, monkeypatch
):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    for _ in range(2):
        data = fetch_mnist("test", **mirror.options)
        assert data.images.tolist() == [[[50]], [[60]]] and data.target.tolist() == [7, 2]
    assert mirror.requests == [f"/{IMAGES}", f"/{LABELS}"]
    assert ("100%" in capsys.readouterr().err) == is_terminal


def test_a_damaged_file_in_the_cache_is_downloaded_again(mirror, tmp_path):
    fetch_mnist("test", **mirror.options)
    (tmp_path / "mnist" / LABELS).write_bytes(b"damaged")
    with pytest.raises(OSError, match=f"{LABELS} has the wrong checksum"):
        fetch_mnist("test", download_if_missing=False, **mirror.options)
    assert fetch_mnist("test", **mirror.options).target.tolist() == [7, 2]
    assert mirror.requests[2:] == [f"/{LABELS}"]


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror, tmp_path):
    mirror.files[IMAGES] = b"<html>Please log in</html>"
    with pytest.raises(OSError, match=r"could not be downloaded.*MD5"):
        fetch_mnist("test", **mirror.options)
    assert list((tmp_path / "mnist").iterdir()) == []


@pytest.mark.parametrize("download", [True, False])
def test_offline_the_error_says_which_files_to_put_where(mirror, tmp_path, download):
    files, mirror.files = mirror.files, {}
    with pytest.raises(OSError) as caught:
        fetch_mnist("test", download_if_missing=download, **mirror.options)
    url, folder = mirror.options["base_url"], tmp_path / "mnist"
    assert f"Save {url}{IMAGES} and {url}{LABELS} unchanged in {folder}" in str(caught.value)
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    assert fetch_mnist("test", **mirror.options).target.tolist() == [7, 2]
    assert len(mirror.requests) == int(download)


def test_omniglot_fetches_only_the_archives_of_its_subset(mirror, monkeypatch):
    picture = BytesIO()
    pytest.importorskip("PIL.Image").new("1", (105, 105)).save(picture, "PNG")
    mirror.files = {}
    for part, alphabet in [("background", "Latin"), ("evaluation", "Angelic")]:
        stream = BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            archive.writestr(f"images_{part}/{alphabet}/character01/1_01.png", picture.getvalue())
        mirror.files[f"images_{part}.zip"] = stream.getvalue()
    monkeypatch.setattr(images, "_CHECKSUMS", checksums(mirror.files))
    assert fetch_omniglot("evaluation", **mirror.options).alphabet.tolist() == ["Angelic"]
    data = fetch_omniglot("all", **mirror.options)
    assert data.alphabet.tolist() == ["Latin", "Angelic"] and data.target.tolist() == [0, 1]
    assert mirror.requests == ["/images_evaluation.zip", "/images_background.zip"]


@pytest.mark.parametrize("fetch", [fetch_mnist, fetch_omniglot])
def test_an_unknown_subset_is_refused_before_any_download(mirror, fetch):
    with pytest.raises(ValueError, match=r"subset must be .* got 'val'"):
        fetch("val", **mirror.options)
    assert mirror.requests == []
