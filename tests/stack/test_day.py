"""A coding agent's day, from the Python SDK."""

from urllib.request import urlopen

from skerry import Client

DOCKERFILE = """
FROM base
RUN install -d -o user /work
ENV PIP_INDEX_URL=https://index.test/simple
USER user
WORKDIR /work
"""
REPOSITORY = {
    "site/index.html": "<h1>It works</h1>",
    "test_tiny.py": (
        "import unittest, tiny\n"
        "class Test(unittest.TestCase):\n"
        "    def test_name(self): self.assertEqual(tiny.__name__, 'tiny')\n"
    ),
}


def read_until(process, text):
    output = b""
    for piece in process.output():
        if text in (output := output + piece.data):
            break
    return output.decode()


def test_a_coding_agents_day(stack, tmp_path):
    for name, text in REPOSITORY.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    with Client(*stack.credentials) as morning:
        morning.templates.build("project", dockerfile=DOCKERFILE)
        morning.volumes.create("results", size_mib=64)
        box = morning.create(template="project", allow="index.test", volumes="results:/results")
        box.files.upload(tmp_path, "repo")
        tests = box.run("pip install -q tiny && python -m unittest 2>/results/tests", cwd="repo")
        assert tests.exit_code == 0, tests.stderr
        server = box.start("python -um http.server -b 127.0.0.1", cwd="repo/site", detached=True)
        assert "port 8000" in read_until(server, b"\n")
        with box.ports.forward(8000) as forward, urlopen(f"{forward.url}/?first") as page:
            assert page.read().decode() == REPOSITORY["site/index.html"]

    with Client(*stack.credentials) as afternoon:
        with afternoon.get(box.id) as box:
            rejoined = box.processes.attach(server.id, offset=server.offset)
            (line,) = read_until(rejoined, b"\n").splitlines()
            assert '"GET /?first HTTP/1.1" 200' in line
        with afternoon.create(volumes="results:/results:ro") as later:
            report = later.files.read_text("/results/tests")
        assert ("Ran 1 test" in report, report.split()[-1]) == (True, "OK")
        afternoon.volumes.delete("results")
        afternoon.templates.delete("project")
