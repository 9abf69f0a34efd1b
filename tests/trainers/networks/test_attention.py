"""The gated Transformer-XL, and stacks of the other recurrent cells."""

import math

import pytest
import torch

from tests.helpers import SMALL_DOOR_KEY, eager
from tests.trainers.helpers import learner_for, weights
from tests.trainers.twins import Twins
from torchgrid.errors import InputError
from torchgrid.trainers import MazeNetwork, Network
from torchgrid.trainers.networks import attention
from torchgrid.trainers.networks.attention import GatedTransformer
from torchgrid.trainers.networks.interface import example_observations
from torchgrid.trainers.networks.memory import LSTM, MinGRU, StackedCells

WIDTH, HEADS, WINDOW = 6, 2, 3
STEPS, ENVS = 11, 4
ATTENTION = {"train.recurrent": True, "train.memory": "attention", "train.memory_steps": 4}
STACK = {"train.recurrent": True, "train.memory": "min_gru", "train.memory_layers": 2}


def random_transformer():
    """Return two layers in float64, with no parameter left at its initial 0 or 1."""
    torch.manual_seed(0)
    transformer = GatedTransformer(WIDTH, 2, WINDOW, HEADS, head_width=WIDTH // HEADS).double()
    for parameter in transformer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return transformer


def random_episodes():
    """Return inputs `[T, N, width]` and starts `[T, N]`. Environment 0 plays one long episode."""
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(STEPS, ENVS, WIDTH, dtype=torch.float64, generator=generator)
    starts = torch.rand(STEPS, ENVS, generator=generator) < 0.25
    starts[:, 0] = False
    assert starts[1:].any()
    return inputs, starts


def run_in_pieces(cell, inputs, starts, piece_steps):
    """Return the outputs `[T, N, width]` and the last hidden state, from several calls."""
    memory = inputs.new_zeros(ENVS, cell.size)
    outputs = []
    for piece, piece_starts in zip(
        inputs.split(piece_steps), starts.split(piece_steps), strict=True
    ):
        output, memory = cell(piece.flatten(0, 1), memory, piece_starts)
        outputs.append(output.view(piece.shape))
    return torch.cat(outputs), memory


def naive_gate(gate, x, y):
    w_r, w_z, w_g = gate.from_sublayer.weight.chunk(3)
    u_r, u_z = gate.from_stream.weight.chunk(2)
    r = torch.sigmoid(w_r @ y + u_r @ x)
    z = torch.sigmoid(w_z @ y + u_z @ x - gate.identity_bias)
    h = torch.tanh(w_g @ y + gate.from_reset_stream.weight @ (r * x))
    return (1 - z) * x + z * h


def naive_attention(module, window):
    """Attend from the last of a list of normalised inputs to all of them, one head at a time."""
    w_q, w_k, w_v = module.query_key_value.weight.chunk(3)
    frequencies = 10_000 ** -(torch.arange(0, WIDTH, 2).double() / WIDTH)
    query = w_q @ window[-1]
    heads = []
    for head in torch.arange(WIDTH).chunk(HEADS):
        scores = []
        for index, token in enumerate(window):
            angles = (len(window) - 1 - index) * frequencies
            position = module.position.weight @ torch.cat([angles.sin(), angles.cos()])
            content_score = (query + module.content_bias)[head] @ (w_k @ token)[head]
            position_score = (query + module.position_bias)[head] @ position[head]
            scores.append((content_score + position_score) / math.sqrt(len(head)))
        values = torch.stack([(w_v @ token)[head] for token in window])
        heads.append(torch.stack(scores).softmax(0) @ values)
    return module.output(torch.cat(heads))


def naive_transformer(transformer, inputs, starts):
    """Compute the paper's equations for each step of one environment, with no cache or mask."""
    stream = list(inputs)
    for layer in transformer.layers:
        episode = []
        outputs = []
        for x, is_start in zip(stream, starts, strict=True):
            if is_start:
                episode = []
            episode.append(layer.attention_norm(x))
            attended = naive_attention(layer.attention, episode[-WINDOW - 1 :])
            y = naive_gate(layer.attention_gate, x, attended.relu())
            outputs.append(naive_gate(layer.mlp_gate, y, layer.mlp(layer.mlp_norm(y)).relu()))
        stream = outputs
    return torch.stack(stream)


@pytest.mark.quick
@pytest.mark.parametrize("piece_steps", [1, 2, WINDOW, 5, STEPS])
def test_attention_follows_its_equations_in_calls_of_any_length(piece_steps):
    transformer = random_transformer()
    inputs, starts = random_episodes()
    outputs, memory = run_in_pieces(transformer, inputs, starts, piece_steps)
    for env in range(ENVS):
        expected = naive_transformer(transformer, inputs[:, env], starts[:, env])
        torch.testing.assert_close(outputs[:, env], expected, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(memory, run_in_pieces(transformer, inputs, starts, 1)[1])


@pytest.mark.parametrize("segment_steps", [4, 128])
def test_a_sequence_has_the_gradient_of_the_equations(segment_steps, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_SEGMENT_STEPS", segment_steps)
    transformer = random_transformer()
    inputs, starts = random_episodes()
    outputs, _ = run_in_pieces(transformer, inputs, starts, STEPS)
    naive = [naive_transformer(transformer, inputs[:, env], starts[:, env]) for env in range(ENVS)]
    parameters = list(transformer.parameters())
    gradient = torch.autograd.grad(outputs.square().sum(), parameters)
    expected = torch.autograd.grad(torch.stack(naive).square().sum(), parameters)
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-5)


def test_an_episode_leaves_no_trace_in_the_cache():
    transformer = random_transformer()
    inputs, starts = random_episodes()
    starts[-1] = True
    _, memory = run_in_pieces(transformer, inputs, starts, 1)
    _, fresh_memory = run_in_pieces(transformer, inputs[-1:], starts[-1:], 1)
    assert torch.equal(memory, fresh_memory)


def test_a_network_with_attention_exports_for_any_batch_size():
    sim = eager(SMALL_DOOR_KEY).sim
    network = Network(sim, (10,), recurrent=True, memory="attention", memory_steps=WINDOW)

    def arguments(batch_size):
        starts = torch.arange(batch_size)[None] % 3 == 1
        memory = torch.rand(batch_size, network.memory_size)
        return example_observations(sim, network, batch_size), memory, starts

    batch = torch.export.Dim("batch")
    example = arguments(5)
    shapes = ({name: {0: batch} for name in example[0]}, {0: batch}, {1: batch})
    exported = torch.export.export(network, example, dynamic_shapes=shapes).module()
    for batch_size in (1, 7):
        given = arguments(batch_size)
        torch.testing.assert_close(exported(*given), network(*given))


@pytest.mark.parametrize("cell_class", [MinGRU, LSTM])
def test_each_stacked_cell_reads_the_highway_output_of_the_one_before(cell_class):
    torch.manual_seed(0)
    stack = StackedCells([cell_class(WIDTH), cell_class(WIDTH)], WIDTH).double()
    inputs, starts = random_episodes()
    expected = inputs
    for cell, highway in zip(stack.cells, stack.highways, strict=True):
        recalled, _ = run_in_pieces(cell, expected, starts, STEPS)
        gate = torch.sigmoid(expected @ highway.weight.T)
        expected = gate * recalled + (1 - gate) * expected
    torch.testing.assert_close(run_in_pieces(stack, inputs, starts, 2)[0], expected)


@pytest.mark.parametrize("settings", [ATTENTION | {"train.memory_layers": 2}, STACK])
@pytest.mark.parametrize(
    ("env_id", "more"),
    [
        (SMALL_DOOR_KEY, {"train.algo": "pqn"}),
        ("BabyAI-GoToLocal-v0", {"train.encoder": "maze"}),
        ("Foraging-5x5-2p-1f-v3", {"train.share_weights": False}),
    ],
)
def test_every_built_in_network_trains_its_second_layer(env_id, more, settings):
    learner, _ = learner_for(env_id, **settings | more)
    second_layers = torch.nn.ModuleList(
        module
        for name, module in learner.network.named_modules()
        if name.endswith(("gru.layers.1", "cell.layers.1", ".cells.1"))
    )
    before = weights(second_layers).clone()
    learner.update(0)
    assert not torch.equal(weights(second_layers), before)


def test_es_trains_a_stack_and_refuses_attention():
    learner, _ = learner_for(SMALL_DOOR_KEY, **STACK | {"train.algo": "es"})
    assert len(learner.network.gru.cells) == 2
    learner.update(0)
    with pytest.raises(InputError, match=r"set \[train\] memory to min_gru"):
        learner_for(SMALL_DOOR_KEY, **ATTENTION | {"train.algo": "es"})


def test_a_bad_number_of_layers_is_refused():
    with pytest.raises(InputError, match="memory_layers"):
        MazeNetwork(eager("BabyAI-GoToLocal-v0").sim, memory_layers=0)


@pytest.mark.compiled
@pytest.mark.parametrize("settings", [ATTENTION, STACK])
def test_compiled_training_equals_eager_training(settings):
    twins = Twins({}, **settings)
    for _ in range(2):  # The second update starts from a filled cache.
        assert twins.update() == (True, True)
