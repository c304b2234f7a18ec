"""The README and the guides do what they show, and every link of the manual leads somewhere."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from conftest import eventually

ROOT = Path(__file__).parents[2]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Starting several processes that import PyTorch can take a minute on a busy machine.
PATIENCE = 110


def name_of(page):
    return str(page.relative_to(ROOT))


class Terminal:
    """Runs commands as a shell with job control would, and keeps all that they print."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        (folder / ".screen").write_text("")
        self.screen = cleanup.enter_context((folder / ".screen").open("a"))
        self.environment, self.background = dict(os.environ), []

    def start(self, command):
        options = {"cwd": self.folder, "env": self.environment, "start_new_session": True}
        process = subprocess.Popen(
            ["bash", "-c", command], stdout=self.screen, stderr=self.screen, **options
        )
        self.cleanup.callback(end, process)
        return process

    def finish(self, process):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE)
        assert process.returncode == 0, f"{process.args[-1]}:\n{self.text()}"

    def enter(self, command, output):
        if command.startswith("export "):
            name, value = command.removeprefix("export ").split("=")
            self.environment[name] = value
        elif command == "kill %1":
            end(self.background.pop(0))
        elif command.endswith(" &"):
            self.background.append(self.start(command.removesuffix(" &")))
        elif command == "railcast status":
            # A person would wait until the job is stuck.
            eventually(lambda: self.finish(self.start(command)) or not self.missing(output))
        else:
            self.finish(self.start(command))

    def text(self):
        return Path(self.screen.name).read_text()

    def missing(self, lines):
        """Ranks print in any order, and can share a line."""
        patterns = {line: ".*".join(map(re.escape, line.split("..."))) for line in lines}
        return [line for line, pattern in patterns.items() if not re.search(pattern, self.text())]


def end(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def run_session(session, folder):
    with contextlib.ExitStack() as cleanup:
        terminal, shown = Terminal(folder, cleanup), []
        for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
            command, *output = step.splitlines()
            terminal.enter(command, output)
            shown += output
        for process in terminal.background:
            terminal.finish(process)
        assert not terminal.missing(shown), terminal.text()


def provide_what_readers_have(folder):
    (folder / "target").mkdir()
    (folder / "target/debug").symlink_to(Path(shutil.which("railcast")).parent)
    header = json.dumps({"w": {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]}}).encode()
    model = len(header).to_bytes(8, "little") + header + bytes(8)
    (folder / "model.safetensors").write_bytes(model)


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_programs_print_what_is_shown(page, tmp_path):
    provide_what_readers_have(tmp_path)
    # A socket that is bound and does not listen keeps its port from others, but not from a hub.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        text = page.read_text().replace(":7100", f":{reservation.getsockname()[1]}")
        programs, sessions = [], ""
        for language, block in BLOCK.findall(text):
            first_line, _, rest = block.partition("\n")
            if language == "python":
                compile(block, page, "exec")
                if re.fullmatch(r"# \w+\.py", first_line):
                    programs.append(first_line[2:])
                    (tmp_path / first_line[2:]).write_text(rest)
            elif language == "rust":
                example = ROOT / first_line.removeprefix("// ")
                assert example.read_text().endswith("\n\n" + rest), f"{example} has changed"
                programs.append(f"examples/{example.stem}")
            elif language == "console":
                run_session(block, tmp_path)
                sessions += block
    assert programs and all(program in sessions for program in programs)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_lead_somewhere():
    links = [(link, page) for page in PAGES for link in re.findall(r"\]\((.*?)\)", prose(page))]
    local = [(link, page) for link, page in links if not link.startswith("https://")]
    assert len(local) > 100
    assert [(name_of(page), link) for link, page in local if not leads_somewhere(link, page)] == []
