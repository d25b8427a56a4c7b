"""Templates and volumes, through E2B's SDK."""

import e2b
import pytest
from e2b import Sandbox, Template, Volume, wait_for_port

from tests.support import registry

ODD = "two\nlines, \"quotes\", 'more' and a \\"


@pytest.fixture(scope="module", autouse=True)
def without_their_templates(stack, e2b_env):
    yield
    stack.forget_builds()


@pytest.mark.long
def test_a_template_is_built_with_logs_tagged_built_upon_and_deleted(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("served")
    (tmp_path / "site/left.out").write_text("")
    template = (
        Template(tmp_path)
        .from_base_image()
        .set_envs({"ODD": ODD, "PATH": "$HOME/tools:$PATH"})
        .copy("site/*.html", "www", mode=0o640)
        .run_cmd('curl -fsS http://api.test/ &&\necho "$(whoami) in $PWD" >/built', user="root")
        .set_workdir("www")
        .set_start_cmd("python -m http.server 8000", wait_for_port(8000))
    )
    logs = []
    built = Template.build(template, "web", tags=["default", "v1"], on_build_logs=logs.append)
    assert any("hello from api.test" in each.message for each in logs)
    assert Template.exists("web")
    assert Template.exists("base")
    assert not Template.exists("web:v2")
    assert Template.assign_tags("web:v1", "latest").build_id == built.build_id
    Template.remove_tags("web", "v1")
    assert {each.tag for each in Template.get_tags("web")} == {"default", "latest"}
    assert Template.get_info("web").default_build.build_id == built.build_id
    assert [each.template_id for each in Template.list().next_items()] == ["web"]
    (listed,) = Template.list_builds("web", tags=["latest"]).next_items()
    assert listed.build_id == built.build_id

    child = Template().from_template("web:latest").set_user("guest").run_cmd("whoami >/tmp/who")
    Template.build(child, "child")
    with Sandbox.create("child") as box:
        line = "sudo -n true || whoami; pwd; cat /built /tmp/who; stat -c '%U %a %n' *"
        assert box.commands.run(line).stdout.splitlines() == [
            *("guest", "/home/user/www", "root in /root", "guest"),
            "user 640 index.html",
        ]
        assert box.commands.run('curl -s localhost:8000 >/dev/null; printf %s "$ODD"').stdout == ODD
        assert box.commands.run("echo $PATH").stdout.startswith("/home/user/tools:/usr/local/sbin")
        with pytest.raises(e2b.SandboxException, match="'web' names a template"):
            box.create_snapshot(name="web:other")
        box.create_snapshot(name="saved")
        with pytest.raises(e2b.BuildException, match="'saved' names a snapshot"):
            Template.build(child, "saved")
        assert Sandbox.delete_snapshot("saved")
    assert [Template.delete("web"), Template.delete("web")] == [True, False]


def test_a_step_that_fails_is_named_in_the_program_that_added_it():
    template = Template().from_base_image().set_envs({"A": "1"})
    template = template.run_cmd("echo the cause; exit 7")
    with pytest.raises(e2b.BuildException, match=r"(?s)run command 'echo.*7\nthe cause$") as error:
        Template.build(template, "broken")
    assert "exit 7" in str(error.traceback[-1].statement)
    template = Template().from_base_image().run_cmd("whoami", user="absent")
    with pytest.raises(e2b.BuildException, match="invalid username: 'absent'"):
        Template.build(template, "broken")
    with pytest.raises(e2b.BuildException, match="does not support the option 'maxCpuCount'"):
        Template.build(template, "broken", max_cpu_count=8)
    with pytest.raises(e2b.BuildException, match=r"step 1: .* is not a supported substitution"):
        Template.build(Template().from_base_image().set_envs({"A": "${"}), "broken")
    assert not Template.exists("broken")


@pytest.fixture(name="registry")
def serving_registry(internet, tmp_path):
    with registry.open_registry(tmp_path, internet):
        yield


@pytest.mark.usefixtures("registry")
@pytest.mark.long
def test_an_image_gets_the_account_user_and_keeps_its_path(tmp_path):
    tools = {f"bin/{name}": "busybox" for name in ("chown", "mkdir", "chmod", "grep", "find")}
    # Busybox stands in for bash, which is all that the SDK asks of it here.
    bash = {"bin/bash": b'#!/bin/sh\nexec /bin/sh "$@"\n', "home/.keep": b""}
    accounts = {"etc/passwd": b"root:x:0:0::/root:/bin/sh\n", "etc/group": b"root:x:0:\n"}
    layers = [registry.busybox_layer(), registry.layer(tools | bash | accounts)]
    config = {"Env": ["PATH=/opt/own:/bin"], "Cmd": ["sh", "-c", "exit 1"]}
    image = registry.push(registry.write_layout(tmp_path / "image", layers, **config), "for-e2b")
    Template.build(Template().from_image(image, *registry.LOGIN), "tiny")
    with Sandbox.create("tiny") as box:
        said = box.commands.run("mkdir /code/a /usr/local/a && id -un; pwd; echo $PATH").stdout
    assert said == "user\n/home/user\n/opt/own:/bin\n"


def test_a_volume_is_read_and_written_with_and_without_a_sandbox():
    volume = Volume.create("notes")
    other = Volume.create("other")
    volume.make_dir("/a/b", force=True)
    written = volume.write_file("/a/b/note", "first", mode=0o600)
    assert (written.path, written.uid, written.mode, written.size) == ("/a/b/note", 1000, 0o600, 5)
    with pytest.raises(e2b.VolumeException, match="exists"):
        volume.write_file("/a/b/note", "second", force=False)
    with pytest.raises(e2b.NotFoundException):
        volume.make_dir("/no/parent")
    assert volume.update_metadata("/a", uid=7).uid == 7
    assert [volume.write_file("/a/c", "", uid=id, gid=id).gid for id in (5, 6)] == [5, 6]

    with Sandbox.create(volume_mounts={"/data": volume}) as box:
        assert box.get_info().volume_mounts == [{"name": "notes", "path": "/data"}]
        box.commands.run("cd /data; echo , second >>a/b/note; ln -s /etc/passwd out")
        assert Volume.connect(volume.volume_id).read_file("/a/b/note") == "first, second\n"
        for outside in ("/out", "/../etc/passwd"):
            with pytest.raises(e2b.NotFoundException):
                volume.read_file(outside)
        with pytest.raises(e2b.SandboxException, match=f"409.*{box.sandbox_id}"):
            Sandbox.create(volume_mounts={"/data": "notes"})
        with pytest.raises(e2b.SandboxException, match=f"second writer of.*{volume.volume_id}"):
            box.fork()
        with pytest.raises(e2b.AuthenticationException):
            Volume(volume.volume_id, "notes", other.token).read_file("/a/b/note")

    assert [each.path for each in volume.list("/", depth=2)] == ["/a", "/a/b", "/a/c", "/out"]
    volume.remove("/a")
    assert not volume.exists("/a/b")
    assert {each.name for each in Volume.list()} >= {"notes", "other"}
    assert all(Volume.destroy(each.volume_id) for each in (volume, other))
    assert not Volume.destroy(volume.volume_id)
