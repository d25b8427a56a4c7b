"""Templates from Dockerfiles, built on `base`."""

import asyncio
import hashlib
import io
import tarfile
from functools import partial

import grpc
import pytest

from skerry import Client, errors
from skerry.v1 import template_pb2, template_pb2_grpc
from skerry_services.api.builds import limits, upkeep
from skerry_store.database import open_database
from tests.support.tenants import Tenant
from tests.support.waiting import eventually

TOKEN = "a-token-for-the-build-alone"
PAGE = hashlib.sha256(b"hello from files.test\n").hexdigest()
BUSYBOX = "/.skerry/usr/bin/busybox"
DOCKERFILE = f"""\
ARG PARENT=base
from $PARENT
ARG FLAVOUR=plain
ENV GREETING="hello there" BUILD_TOKEN="" \\
    # This line is no part of it.
    PATH=/srv/app/bin:$PATH
WORKDIR /srv
COPY --chown=user:sudo . app/
COPY --chmod=600 notes.txt /etc/renamed
ADD bundle.tar.gz /opt/bundle
ADD --checksum=sha256:{PAGE} https://files.test/page.txt /opt/
COPY <<END /opt/made
$FLAVOUR 'as written'
END
USER user
WORKDIR app
RUN --mount=type=cache,target=/var/cache/$FLAVOUR --mount=type=tmpfs,target=scratch \\
    echo $BUILD_TOKEN | tee /var/cache/$FLAVOUR/seen >scratch/seen; \\
    tool > built && curl -sS https://api.test/for-the-build; sleep 999 &
EXPOSE 8000
HEALTHCHECK CMD curl -sf localhost:8000/built
CMD ["{BUSYBOX}", "httpd", "-f", "-p", "8000"]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("context")
    files = {
        "Dockerfile": "\ufeff" + DOCKERFILE.replace("\n", "\r\n"),
        ".dockerignore": "**/*.log\r\n!kept.log\r\n.git\r\n",
        "bin/tool": '#!/bin/sh\necho "$GREETING, $FLAVOUR, $(id -un)"\n',
        **dict.fromkeys(["notes.txt", "kept.log", "bin/noise.log", ".git/HEAD"], "text\n"),
        f"it's $odd\n{'ü' * 90}": "odd\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    (folder / "bin/tool").chmod(0o755)
    (folder / "outside").symlink_to("/etc/hostname")
    with tarfile.open(folder / "bundle.tar.gz", "w:gz") as bundle:
        bundle.add(folder / "notes.txt", "inner/notes.txt")
    return folder


@pytest.fixture(scope="module")
def build_web(stack, folder):
    stack.client.secrets.set("for-builds", TOKEN, hosts="api.test", env="BUILD_TOKEN")

    def build_web(name="web", **options):
        log = []
        template = stack.client.templates.build(
            name,
            context=folder,
            args={"FLAVOUR": "spiced"},
            allow=["files.test", "api.test"],
            secrets="for-builds",
            on_log=log.append,
            **options,
        )
        return template, "".join(log)

    yield build_web
    stack.client.secrets.delete("for-builds")
    stack.sql("DELETE FROM build_steps")
    stack.client.templates.delete("web")


@pytest.fixture(scope="module")
def web(build_web):
    return build_web()[0]


def count_sandboxes(stack):
    return int(stack.sql("SELECT count(*) FROM sandboxes"))


def left_by_builds(stack):
    sandboxes = [each for each in stack.client.list() if "skerry.build" in each.info.labels]
    query = "SELECT c.id FROM checkpoints c JOIN sandboxes s ON s.id = sandbox_id"
    return [*sandboxes, *stack.sql(f"{query} WHERE labels ? 'skerry.build'").split()]


def test_a_sandbox_begins_as_the_dockerfile_says_with_its_server_up(stack, web, internet):
    assert internet.site.last("/for-the-build").headers["authorization"] == f"Bearer {TOKEN}"
    assert (web.tags, web.user, web.cwd) == (["latest"], "user", "/srv/app")
    assert set(web.env) == {"GREETING", "BUILD_TOKEN", "PATH"}
    assert left_by_builds(stack) == []
    with stack.client.create(template="web", env={"OWN": "own"}) as sandbox:
        assert (sandbox.info.template, sandbox.info.template_version) == ("web", web.id)
        assert [each.name for each in sandbox.processes.list()] == ["start"]
        assert sandbox.info.allow == sandbox.info.secrets == []

        def said(line):
            return sandbox.run(line).stdout.splitlines()

        assert said("curl -s localhost:8000/built") == ["hello there, spiced, user"]
        assert said("pwd; tool; echo $OWN$BUILD_TOKEN; pgrep sleep") == [
            *("/srv/app", "hello there, , user", "own")
        ]
        assert said("stat -c '%U:%G %a' . bin/tool /etc/renamed /opt/page.txt") == [
            *("user:sudo 755", "user:sudo 755", "root:root 600", "root:root 600")
        ]
        assert said("find . -name '*.log' -o -name .git; readlink outside; cat it*") == [
            *("./kept.log", "/etc/hostname", "odd")
        ]
        assert said("cat /opt/bundle/inner/notes.txt /opt/made") == ["text", "spiced 'as written'"]
        sandbox.set_secrets(["for-builds"])
        assert said("echo $BUILD_TOKEN; cat /var/cache/spiced/seen scratch/seen") == 3 * [
            "skerry-placeholder-for-builds"
        ]


def test_its_server_begins_after_a_volume_is_mounted_and_with_no_boot(stack, web):
    volume = stack.client.volumes.create("pages", size_mib=64)
    with stack.client.create(volumes="pages:/pages") as writer:
        writer.run("echo from the volume >/pages/built")
    with stack.client.create(template="web", volumes="pages:/srv/app") as sandbox:
        assert sandbox.run("curl -s localhost:8000/built").stdout == "from the volume\n"
        phases = {span.name for span in stack.client.trace(sandbox.id).spans}
        assert ("restore" in phases, "boot" in phases) == (True, False)
    stack.client.volumes.delete(volume.id)


def test_another_project_reaches_no_template_build_log_or_upload(stack, web, folder):
    templates = stack.client.templates
    sha256 = templates.upload(folder / "bundle.tar.gz")
    key = Tenant(stack, "default").key()
    with Client(stack.address, key) as other:
        theirs = other.templates
        assert theirs.list() == theirs.builds.list() == []
        for reach in (
            *(theirs.get, theirs.delete, lambda name: theirs.tag(name, "theirs")),
            lambda name: other.create(template=name),
        ):
            for name in (web.id, "web", "web:latest"):
                with pytest.raises(errors.NotFoundError, match="does not exist; choose from: base"):
                    reach(name)
        for reach in (theirs.builds.get, theirs.builds.cancel):
            for name in (web.build, "web"):
                with pytest.raises(errors.NotFoundError, match="there is no build"):
                    reach(name)
    # The SDK would stop at a look-up before each of these.
    with stack.channel() as channel:
        stub = template_pb2_grpc.TemplateServiceStub(channel)
        build = partial(template_pb2.CreateBuildRequest, name="theirs", dockerfile="FROM base")
        for call, request in (
            (stub.WatchBuild, template_pb2.WatchBuildRequest(build=web.build)),
            (stub.GetUpload, template_pb2.GetUploadRequest(upload=sha256)),
            (stub.CreateBuild, build(context_upload=sha256)),
            (stub.CreateBuild, build(image_upload=sha256)),
        ):
            with pytest.raises(grpc.RpcError) as refusal:
                next(call(request, metadata=[("authorization", f"Bearer {key}")]))
            assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    assert templates.get(web.id) == web


def test_a_rebuild_repeats_only_what_has_changed_and_tags_move(stack, web, build_web, folder):
    templates, before = stack.client.templates, count_sandboxes(stack)
    (folder / "notes.txt").touch()
    (folder / "bin/noise.log").write_text("this is ignored")
    assert build_web()[0] == web
    assert count_sandboxes(stack) == before

    templates.tag("web", "stable")
    changed, log = build_web(dockerfile=DOCKERFILE.replace("tool >", "echo second >"))
    assert (log.count("cached"), count_sandboxes(stack)) == (7, before + 1)
    assert [(each.id, each.tags) for each in templates.list("web")] == [
        *((changed.id, ["latest"]), (web.id, ["stable"]))
    ]
    with stack.client.create(template="web") as sandbox:
        templates.delete(changed.id)
        assert sandbox.run("curl -s localhost:8000/built").stdout == "second\n"
    with pytest.raises(errors.NotFoundError, match="choose from: web:stable"):
        stack.client.create(template="web")
    templates.tag(web.id, "latest")
    templates.delete("web:stable")
    assert templates.get("web") == web


@pytest.mark.long
def test_where_its_memory_cannot_be_loaded_it_boots_and_starts_its_server(stack, web):
    its_own = f"WHERE id = (SELECT snapshot_id FROM templates WHERE id = '{web.id}')"
    stack.sql(f"UPDATE snapshots SET fingerprint = 'old ' || fingerprint {its_own}")
    try:
        with stack.client.create(template=web.id) as sandbox:
            assert "spiced" in sandbox.run("curl -s localhost:8000/built").stdout
    finally:
        stack.sql(f"UPDATE snapshots SET fingerprint = substr(fingerprint, 5) {its_own}")


@pytest.mark.long
def test_a_template_on_a_template_in_another_size(stack, web):
    script = "#!/bin/sh\necho $GREETING again >built"
    dockerfile = f"FROM web\nRUN <<END\n{script}\nEND\n"
    line = ("template", "build", "child:v1", "--file", "-")
    id = stack.ok(*line, stdin=dockerfile.encode()).strip()
    assert stack.json("template", "get", "child:v1")["source"] == f"web ({web.id})"
    assert id in stack.ok("template", "ls")
    assert "[2/2] RUN <<END" in stack.ok("template", "logs", "child")
    with stack.client.create(template=id, memory_mib=384) as sandbox:
        assert sandbox.run("curl -s localhost:8000/built").stdout == "hello there again\n"
    stack.ok("template", "rm", "child")
    assert "choose from: base" in stack.complaint("template", "get", "child")


def test_a_failed_build_shows_its_step_and_output_and_moves_no_tag(stack, web):
    flood = f"yes {'x' * 9} | head -c {(limits.LOG_KEPT_MIB + 1) << 20}"
    dockerfile = f"FROM base\n\nRUN {flood}; printf '\\033[31m'; curl -s api.test; exit 3"
    with pytest.raises(errors.FailedPreconditionError) as failure:
        stack.client.templates.build("web", dockerfile=dockerfile)
    first, *output = str(failure.value).splitlines()
    assert "line 3, " in first
    assert "RUN yes" in first
    assert first.endswith("it exited with status 3")
    assert any("api.test" in line for line in output)
    assert (stack.client.templates.get("web"), left_by_builds(stack)) == (web, [])
    log = []
    assert stack.client.templates.builds.watch("web", log.append).state == "failed"
    assert "no longer kept" in log[0]
    assert len("".join(log)) <= limits.LOG_KEPT_MIB << 20
    assert "\x1b" not in "".join(log)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": "echo no port >&2; exit 4", "ready": "false"}, r"status 4 \(no port\)"),
        ({"ready": "echo not yet; false", "ready_timeout": 3}, r"not pass in 3 s \(not yet\)"),
        ({"dockerfile": "FROM web\nRUN sleep 99", "timeout": 1}, "1 s were up"),
        ({"dockerfile": "FROM web\nCOPY bin/noise.log /"}, "line 2.* not in the context"),
        ({"dockerfile": "FROM web\nCOPY --chown=who bin /x"}, "who is not in /etc/passwd"),
        ({"dockerfile": "FROM web\nADD https://files.test/a /"}, "download failed.*403"),
    ],
)
def test_a_failure_names_its_cause(stack, web, folder, options, cause):
    with pytest.raises(errors.FailedPreconditionError, match=cause):
        stack.client.templates.build("bad", context=folder, **{"dockerfile": "FROM web", **options})
    assert (stack.client.templates.list("bad"), left_by_builds(stack)) == ([], [])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dockerfile": "FROM base\n\nONBUILD RUN x"}, "line 3 .*'ONBUILD' is not a supported"),
        ({"dockerfile": "FROM base", "tags": "a/b"}, "a tag cannot be"),
        ({"dockerfile": "FROM base", "allow": "http://"}, "http://"),
        ({"dockerfile": "FROM base", "memory_mib": 1}, "memory_mib cannot be 1"),
        ({"image": "Not An Image"}, "cannot name an image"),
        ({}, "nothing to build"),
    ],
)
def test_a_bad_request_begins_no_build(stack, options, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        stack.client.templates.build("refused", **options)
    assert stack.client.templates.builds.list("refused") == []


def test_an_upload_is_named_by_its_content_and_stored_once(stack, tmp_path):
    with tarfile.open(tmp_path / "context.tar", "w") as archive:
        member = tarfile.TarInfo("large")
        member.size = 3 << 20
        archive.addfile(member, io.BytesIO(bytes(member.size)))
    sha256 = hashlib.sha256((tmp_path / "context.tar").read_bytes()).hexdigest()
    for _ in range(2):
        assert stack.client.templates.upload(tmp_path / "context.tar") == sha256
    query = f"FROM upload_chunks JOIN uploads ON id = upload_id WHERE sha256 = '{sha256}'"
    assert stack.sql(f"SELECT count(*) {query}") == "4"


async def test_steps_and_uploads_expire_after_their_last_use(stack, web, folder):
    templates = stack.client.templates
    stale, fresh = (templates.upload(folder / name) for name in ("notes.txt", "bin/tool"))
    old, recent, *others = stack.sql("SELECT key FROM build_steps").split()
    for table, row, hours in (
        ("uploads", f"sha256 IN ('{stale}', '{fresh}')", 25),
        ("build_steps", f"key = '{old}'", limits.STEP_DAYS * 24 + 1),
        ("build_steps", f"key = '{recent}'", limits.STEP_DAYS * 24 - 1),
    ):
        stack.sql(f"UPDATE {table} SET use_time = now() - interval '{hours} hours' WHERE {row}")
    templates.upload(folder / "bin/tool")
    async with open_database(stack.database_url) as database:
        await upkeep.expire(database)
    assert {stale, fresh} & set(stack.sql("SELECT sha256 FROM uploads").split()) == {fresh}
    assert set(stack.sql("SELECT key FROM build_steps").split()) == {recent, *others}


async def slow_build(client, name):
    is_running = asyncio.Event()

    def hear(text):
        if "under-way" in text:
            is_running.set()

    dockerfile = "FROM base\nRUN printf under-%s way; sleep 999"
    task = asyncio.create_task(client.templates.build(name, dockerfile=dockerfile, on_log=hear))
    await asyncio.wait_for(is_running.wait(), 90)
    return task


async def test_a_build_that_its_caller_gives_up_is_cancelled(stack):
    async with stack.async_client() as client:
        task = await slow_build(client, "abandoned")
        task.cancel()
        await asyncio.wait([task])
        assert (await client.templates.builds.get("abandoned")).state == "cancelled"
    eventually(lambda: not left_by_builds(stack))


async def test_a_build_whose_api_dies_is_failed_and_leaves_nothing(stack):
    async with stack.async_client() as client:
        task = await slow_build(client, "orphan")
        stack.kill("api")
        stack.sql("UPDATE builds SET alive_time = now() - interval '1 hour' WHERE name = 'orphan'")
        with pytest.raises(errors.FailedPreconditionError, match="the API stopped"):
            await task
    eventually(lambda: not left_by_builds(stack))
    stack.wait_until_well()
