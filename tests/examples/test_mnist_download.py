import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
from commands import run

from examples import mnist, mnist_data
from examples.errors import UserError

FIRST, *_, LAST = mnist_data.MD5


@pytest.fixture
def mirrors(monkeypatch, few_digits, idx):
    """Replaces the mirrors by local ones, each of which acts as its name says."""
    files = {name: idx(array) for name, array in few_digits.items()}
    requests = []

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            _, kind, name = self.path.removesuffix(".gz").split("/")
            if kind == "absent":
                return self.send_error(404)
            body = gzip.compress(files[name] + (b"!" if kind == "altered" else b""))
            body = b"<html>Sign in</html>" if kind == "portal" else body
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if kind == "cut" else body)

        def log_message(self, *args):
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Mirror)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    sums = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
    monkeypatch.setattr(mnist_data, "MD5", sums)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def use(*kinds):
        urls = [f"http://127.0.0.1:{server.server_port}/{kind}/" for kind in kinds]
        monkeypatch.setattr(mnist_data, "MIRRORS", urls)
        return requests

    use("good")
    yield use
    server.shutdown()
    server.server_close()


def test_the_flag_downloads_once_and_loads(mirrors, tmp_path, few_digits):
    requests = mirrors("good")
    flags = "--download", f"--data_dir={tmp_path / 'new' / 'folder'}"
    for _ in range(2):
        data = run(mnist, *flags, main=mnist_data.from_flags)
        np.testing.assert_array_equal(data["train"][0], few_digits[FIRST])
        assert len(requests) == 4


def test_without_a_data_dir_the_files_go_to_the_cache(mirrors, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert len(run(mnist, "--download", main=mnist_data.from_flags)["train"][0]) == 400
    assert len(list((tmp_path / ".cache/kfac_lite/mnist").iterdir())) == 4


@pytest.mark.parametrize("fault", ["absent", "cut", "altered", "portal"])
def test_a_bad_mirror_leaves_no_file_and_the_next_is_tried(mirrors, tmp_path, fault):
    mirrors(fault)
    with pytest.raises(UserError, match=f"Could not download {FIRST}.gz"):
        mnist_data.download(tmp_path)
    assert not list(tmp_path.iterdir())

    mirrors(fault, "good")
    mnist_data.download(tmp_path)
    assert len(mnist_data.load(str(tmp_path))["test"][1]) == 100


def test_an_interrupted_write_leaves_no_file(mirrors, tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mnist_data.download(tmp_path)
    assert not list(tmp_path.iterdir())


def test_another_data_set_is_neither_replaced_nor_mixed_in(mirrors, tmp_path, idx):
    theirs = tmp_path / LAST
    theirs.write_bytes(idx(np.ones(100)))
    with pytest.raises(UserError, match=f"{theirs.name} is not MNIST's"):
        mnist_data.download(tmp_path)
    assert list(tmp_path.iterdir()) == [theirs]
    assert theirs.read_bytes() == idx(np.ones(100))
