"""The page in headless Chromium. Every test also fails on a console error or a network request."""

import base64
import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.browser import find_chromium, headless_chromium
from tests.trainers.page.conftest import MARKUP, TRANSCRIPT_STEPS
from tests.trainers.page.helpers import (
    MAX_STEPS,
    TASK,
    atlas_tiles,
    episodes_of,
    play_again,
    unpack,
)
from torchgrid import trainers
from torchgrid.trainers.run_files import kept_steps, read_metrics

pytest.importorskip("playwright")
pytestmark = pytest.mark.skipif(find_chromium() is None, reason="needs chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    with headless_chromium() as started:
        yield started


@pytest.fixture
def open_page(browser, tmp_path):
    """A function that opens a page's HTML in a new tab."""
    problems = []
    tabs = []

    def open_html(html, width=1280, **options):
        path = tmp_path / f"{len(tabs)}.html"
        path.write_text(html, encoding="utf-8")

        def note_request(request):
            if request.url != path.as_uri() and not request.url.startswith("data:"):
                problems.append(request.url)

        tab = browser.new_page(viewport={"width": width, "height": 900}, offline=True, **options)
        tabs.append(tab)
        tab.on("request", note_request)
        tab.on("console", lambda message: problems.append(message.text))
        tab.on("pageerror", problems.append)
        tab.goto(path.as_uri())
        return tab

    yield open_html
    for tab in tabs:
        tab.close()
    assert problems == []


@pytest.fixture(scope="module")
def page(runs):
    return trainers.view(runs, steps="all", episodes=8, pick_from=32)


def wait_for_episode(tab):
    tab.wait_for_selector("#player[aria-busy=false]")


def watch(tab, row=0):
    tab.get_by_role("button", name="Watch").nth(row).click()
    wait_for_episode(tab)


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def level_of(panel):
    return panel.locator(".fine").text_content().split()[1]


def read_episode(tab, panel, step_count):
    """Step through a panel with the keyboard, and return the numbers that it shows."""
    shown = {"actions": [], "probabilities": [], "Value": [], "Reward": []}
    tab.locator("#slider").focus()
    tab.keyboard.press("Home")
    for _ in range(step_count):
        lines = panel.locator(".action").evaluate_all(
            "lines => lines.map(line => [line.lastChild.textContent, line.ariaCurrent])"
        )
        shown["actions"].append([is_taken for _, is_taken in lines].index("true"))
        shown["probabilities"].append([float(text.rstrip("%")) / 100 for text, _ in lines])
        for name in ("Value", "Reward"):
            shown[name].append(float(panel.locator(f"[data-name={name}] output").text_content()))
        tab.keyboard.press("ArrowRight")
    return {name: torch.tensor(values) for name, values in shown.items()}


def check_against_policy(tab, panel, policy):
    step_count = int(panel.locator(".result").text_content().split()[2])
    shown = read_episode(tab, panel, step_count)
    logits, values, rewards = play_again(policy, TASK, level_of(panel), shown["actions"])
    torch.testing.assert_close(shown["probabilities"], logits.softmax(1), atol=5.2e-4, rtol=0)
    torch.testing.assert_close(shown["Value"], values, atol=1e-6, rtol=1e-3)
    torch.testing.assert_close(shown["Reward"], rewards, atol=0, rtol=1e-3)


@pytest.mark.quick
def test_a_failed_episode_shows_the_policys_own_numbers_at_each_step(open_page, page, runs):
    tab = open_page(page.html)
    watch(tab)
    panel = tab.locator(".panel")
    assert panel.locator(".result").text_content() == f"failed · {MAX_STEPS} steps · return 0"
    assert panel.locator(".mission").text_content() == "get to the green goal square"
    check_against_policy(tab, panel, trainers.load_policy(runs / "a"))
    assert tab.text_content("#step") == f"step {MAX_STEPS} of {MAX_STEPS}"
    assert panel.locator(".taken").count() == 0  # No action follows the last state.


def test_two_checkpoints_play_the_same_level_side_by_side(open_page, page, runs):
    step = kept_steps(runs / "a")[0]
    tab = open_page(page.html)
    watch(tab)
    tab.select_option("#rival", label=f"a at step {step:,}")
    tab.select_option("#outcome", "succeeded")
    wait_for_episode(tab)
    last, earlier = tab.locator(".panel").all()
    assert level_of(last) == level_of(earlier)
    check_against_policy(tab, last, trainers.load_policy(runs / "a"))
    check_against_policy(tab, earlier, trainers.load_policy(runs / "a", step=step))


def test_the_canvas_shows_each_steps_tiles(open_page, page):
    tab = open_page(page.html)
    watch(tab, row=1)
    level_id = level_of(tab.locator(".panel"))
    (block,) = [block for one, block in episodes_of(page, -1) if one["level_id"] == level_id]
    tile_colours = atlas_tiles(page).mean((1, 2))
    frames = unpack(block["frame_of_step"])
    assert len(set(frames)) > 2
    for step in (3, MAX_STEPS, 0):
        tab.fill("#slider", str(step))
        for name in ("board", "observation"):
            tiles = unpack(block["agents"][0][f"{name}s"])[frames[step]]
            url = tab.locator(f"canvas.{name}").evaluate("canvas => canvas.toDataURL()")
            image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB")
            cell_colours = np.asarray(image.reduce(image.width // tiles.shape[1]))
            np.testing.assert_allclose(cell_colours, tile_colours[tiles], atol=4)


def test_failures_come_first_and_keys_and_filters_choose_episodes(open_page, page):
    tab = open_page(page.html)
    tab.clock.install()
    watch(tab)
    outcomes = texts(tab, "#episode-list .spread :first-child")
    assert outcomes == sorted(outcomes) and set(outcomes) == {"failed", "succeeded"}
    first_level = level_of(tab.locator(".panel"))

    tab.keyboard.press("j")
    wait_for_episode(tab)
    second_level = level_of(tab.locator(".panel"))
    assert second_level != first_level
    for key, step in (("Shift+ArrowRight", 10), ("ArrowLeft", 9), ("End", MAX_STEPS), ("Home", 0)):
        tab.keyboard.press(key)
        assert tab.input_value("#slider") == str(step)
    tab.keyboard.press("Space")
    tab.clock.run_for(5000)
    assert (tab.input_value("#slider"), tab.text_content("#play")) == (str(MAX_STEPS), "Play")

    tab.select_option("#outcome", "failed")
    assert tab.locator("#episode-list li").count() == outcomes.count("failed")
    tab.fill("#search", first_level)
    wait_for_episode(tab)
    assert level_of(tab.locator(".panel")) == first_level
    tab.press("#search", "j")  # It is typed, and is no command.
    tab.wait_for_selector("#player", state="hidden")
    assert tab.text_content("#episode-count") == "0 of 8 episodes"


def test_the_table_and_the_curves_show_what_the_runs_logged(open_page, page, runs):
    tab = open_page(page.html)
    titles = texts(tab, "#runs thead tr > *")
    row = dict(zip(titles, texts(tab, "#runs tbody tr:last-child td"), strict=True))
    logged = read_metrics(runs / "b")[-1]
    assert float(row["return"]) == pytest.approx(logged["eval/mean_return"], rel=1e-3)
    assert (row["seed"], row["bonuses"], row["train.label"]) == ("4", "none", "<b>b</b>")
    assert "ppo.clip" not in titles and TASK in tab.text_content("#shared")

    tab.select_option("#metric", "entropy")
    tab.select_option("#axis", "seconds")
    tab.locator("#runs tbody tr").last.hover()
    name, value, _, seconds, unit = tab.text_content("#curve-readout").split()
    assert (name, unit) == ("b:", "seconds")
    assert float(value) == pytest.approx(logged["entropy"], rel=1e-3)
    assert float(seconds) == pytest.approx(logged["cpu_seconds"], rel=1e-2)

    assert tab.locator("#curves .curve").count() == 2
    tab.locator("#runs input").first.uncheck()
    assert tab.locator("#curves .curve").count() == 1
    tab.get_by_role("button", name="steps", exact=True).click()
    assert texts(tab, "#runs label") == ["b", "a"]


def test_damaged_and_unfinished_runs_are_named_and_the_rest_are_shown(open_page, runs, tmp_path):
    folder = tmp_path / "runs"
    for name in ("cut-checkpoint", "good", "no-config", "unfinished"):
        shutil.copytree(runs / "b", folder / name)
    (folder / "cut-checkpoint" / "checkpoint.pt").write_bytes(b"PK")
    (folder / "no-config" / "config.ini").write_text("<i>")
    metrics = folder / "unfinished" / "metrics.jsonl"
    metrics.write_text(metrics.read_text().splitlines()[0] + '\n{"step": 5')

    tab = open_page(trainers.view(folder, episodes=2, pick_from=2).html)
    notes = "\n".join(texts(tab, "#note-list li"))
    for words in ("cut-checkpoint has no episodes", "no-config is damaged", "unfinished is unfin"):
        assert words in notes
    assert "good" not in notes
    assert texts(tab, "#runs em") == ["damaged", "damaged", "unfinished"]
    assert tab.locator("#curves .curve").count() == 4
    watch(tab)
    assert texts(tab, ".panel h2") == ["good at step 512"]


def test_each_agent_has_its_own_view_and_numbers(open_page, team_run):
    tab = open_page(trainers.view(team_run, episodes=2, pick_from=2).html)
    views = []
    shown = []
    for agent in (0, 1):
        tab.select_option("#agent", str(agent))
        wait_for_episode(tab)
        views.append(tab.locator("canvas.observation").evaluate("canvas => canvas.toDataURL()"))
        shown.append(read_episode(tab, tab.locator(".panel"), step_count=3))
        tab.keyboard.press("Home")
    assert views[0] != views[1]

    actions = torch.stack([agent["actions"] for agent in shown], 1)
    level_id = level_of(tab.locator(".panel"))
    policy = trainers.load_policy(team_run)
    task = "Foraging-2s-8x8-2p-2f-v3"
    logits, values, _ = play_again(policy, task, level_id, actions, global_state=True)
    for agent in (0, 1):
        probabilities = logits[:, agent].softmax(1)
        torch.testing.assert_close(shown[agent]["probabilities"], probabilities, atol=6e-4, rtol=0)
        torch.testing.assert_close(shown[agent]["Value"], values[:, agent], atol=1e-6, rtol=1e-3)


def test_a_transcript_shows_prompts_and_answers_as_text(open_page, transcript):
    path, _ = transcript
    tab = open_page(trainers.view(path, settings={"env.max_steps": TRANSCRIPT_STEPS}).html)
    wait_for_episode(tab)
    assert tab.text_content(".prompt").startswith("Possible actions: turn left")
    assert tab.text_content(".answer") == tab.text_content(".taken")
    tab.fill("#slider", "2")
    assert tab.text_content(".answer") == MARKUP
    assert "unreadable" in tab.text_content(".exchange") and texts(tab, ".taken") == ["turn left"]
    assert tab.locator("img").count() == 1 and tab.locator("canvas.board").is_visible()


def test_it_fits_a_narrow_screen_and_follows_dark_mode(open_page, page):
    tab = open_page(page.html, width=360, color_scheme="dark")
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    watch(tab)
    tab.select_option("#rival", index=1)
    wait_for_episode(tab)
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    assert np.asarray(Image.open(io.BytesIO(tab.screenshot())).convert("L")).mean() < 100


def test_it_works_inside_a_notebooks_frame(open_page, page):
    frame = open_page(page._repr_html_()).frames[1]
    watch(frame)
    frame.fill("#slider", "2")
    assert frame.locator(".taken").count() == 1


def test_a_page_of_curves_alone_has_no_episodes(open_page, runs):
    tab = open_page(trainers.view(runs, episodes=0).html)
    assert tab.locator("#curves .curve").count() == 2 and tab.is_hidden("#show-episodes")


def test_the_security_policy_blocks_any_other_script(browser, page):
    html = page.html.replace("</body>", "<script>document.title = 'ran'</script></body>")
    tab = browser.new_page(offline=True)
    tab.set_content(html)
    assert tab.title() != "ran" and tab.locator("#runs tbody tr").count() == 2
    policy = tab.get_attribute("meta[http-equiv]", "content")
    assert policy.startswith("default-src 'none'; img-src data:;")
