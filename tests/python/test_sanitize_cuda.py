"""Which of racecheck's findings scripts/sanitize_cuda.py lets pass."""

import runpy
from pathlib import Path
from types import SimpleNamespace

script = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "scripts/sanitize_cuda.py"))


def log(test, first, *others):
    lines = [f"Error: Race reported between Write access at f(int)+0x10 in {first}"]
    lines += [f"    and Read access at void g<(int)1>()+0x20 in {place} [4 hazards]" for place in others]
    return f"[ RUN      ] {test}\n" + "".join(f"========= {line}\n" for line in [*lines, ""])


def passes(text):
    (finding,) = script.findings_in(text)
    return script.is_explained("racecheck", *finding)


def test_each_known_access_is_one_line_of_the_source():
    sites = [site for race in script.RACES for site in race.writes + race.others]
    assert [site for site in sites if len(script.places(site)) != 1] == []


def test_only_the_known_pairs_of_lines_pass():
    race, test = script.RACES[0], "FewTiles.PipelineWraps/cuda"
    (write,), (read,), (other_read,) = map(script.places, (race.writes[0], *race.others[:2]))
    assert passes(log(test, write, read, other_read))
    assert passes(log(test, read, write))
    assert not passes(log(test, write, read, "int4.cuh:1"))
    assert not passes(log(test, read, other_read))
    assert not passes(log("FewTiles.SplitK/cuda", write, read))
    assert not passes(log(test, write, read).replace(f" in {read}", ""))
