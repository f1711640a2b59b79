"""Written by scripts/kernels from the sources of family `gdn`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
from metalrt._plan.layout import Layout
from metalrt.ops._shared.kernels import BatchParams

AHEAD: Final = 8
BY_CHANNEL: Final = 1
BY_INPUT: Final = 2
CHUNK: Final = 32
CHUNK_THREADS: Final = 128
CHUNK_VECTORS: Final = 4
GRID_ROWS: Final = 32768
SCATTERED: Final = 0
SIDE: Final = 32
SPAN: Final = 128
TAPS: Final = 4
TEAMS: Final = 16
THREADS: Final = 128
TILE: Final = 16

class GatingParams(NamedTuple):
    a: Layout | None = None
    b: Layout | None = None
    decay: Layout | None = None
    dt_bias: Layout | None = None
    g: Layout | None = None
    beta: Layout | None = None
    rows: int = 0
    heads: int = 0
    decay_is_log: int = 0
    log_decay: int = 0

class ConvParams(NamedTuple):
    batch: BatchParams = BatchParams()
    channels: int = 0
    width: int = 0
    history: int = 0
    silu: int = 0
    in_place: int = 0
    outputs: int = 0
    x: Layout | None = None
    y: Layout | None = None
    weight: Layout | None = None
    bias: Layout | None = None
    state: Layout | None = None
    state_out: Layout | None = None

class DeltaRuleParams(NamedTuple):
    batch: BatchParams = BatchParams()
    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    scale: float = 0
    qk_l2norm: int = 0
    tiled: int = 0
    in_place: int = 0
    outputs: int = 0
    chunked_from: int = 0
    q: Layout | None = None
    k: Layout | None = None
    v: Layout | None = None
    o: Layout | None = None
    g: Layout | None = None
    beta: Layout | None = None
    state: Layout | None = None
    state_out: Layout | None = None

class LayerParams(NamedTuple):
    batch: BatchParams = BatchParams()
    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    channels: int = 0
    width: int = 0
    history: int = 0
    scale: float = 0
    eps: float = 0
    sigmoid_gate: int = 0
    tiled: int = 0
    in_place: int = 0
    conv_in_place: int = 0
    outputs: int = 0
    chunked_from: int = 0
    qkv: Layout | None = None
    z: Layout | None = None
    y: Layout | None = None
    a: Layout | None = None
    b: Layout | None = None
    conv: Layout | None = None
    a_log: Layout | None = None
    dt_bias: Layout | None = None
    norm: Layout | None = None
    conv_state: Layout | None = None
    conv_state_out: Layout | None = None
    state: Layout | None = None
    state_out: Layout | None = None

class TokenRuns(NamedTuple):
    shift: int = 0
    per_sequence: int = 0

class ConvRunParams(NamedTuple):
    runs: TokenRuns = TokenRuns()
    only_from: int = 0
    state_form: int = 0
    state_out_form: int = 0
    conv: ConvParams = ConvParams()

class LayerFinishParams(NamedTuple):
    norm_groups: int = 0
    spread_shift: int = 0
    runs: TokenRuns = TokenRuns()
    value_heads: int = 0
    value_dim: int = 0
    chunked_from: int = 0
    state_form: int = 0
    sigmoid_gate: int = 0
    eps: float = 0
    inverse_dim: float = 0
    conv: ConvParams = ConvParams()
    z: Layout | None = None
    y: Layout | None = None
    norm: Layout | None = None

class DeltaStepParams(NamedTuple):
    group_size: int = 0
    slice_shift: int = 0
    loads_vectors: int = 0
    stores_vectors: int = 0
    state_form: int = 0
    rule: DeltaRuleParams = DeltaRuleParams()
    conv: ConvParams = ConvParams()
    a_log: Layout | None = None
    dt_bias: Layout | None = None

class DeltaChunkParams(NamedTuple):
    rule: DeltaRuleParams = DeltaRuleParams()
    queries: Layout | None = None
    keys: Layout | None = None
    converts: int = 0
    spare: int = 0
    spacing: int = 0

class TokenSteps(NamedTuple):
    token: int = 0
    head: int = 0

class DeltaDecodeParams(NamedTuple):
    slot_step: int = 0
    head_step: int = 0
    slice_shift: int = 0
    in_place: int = 0
    batch: BatchParams = BatchParams()
    head_inverse: int = 0
    tiled: int = 0
    key_heads: int = 0
    value_dim: int = 0
    qk_l2norm: int = 0
    outputs: int = 0
    scale: float = 0
    g_dtype: int = 0
    beta_dtype: int = 0
    inputs: tuple[TokenSteps, ...] = (TokenSteps(),) * 3
    g_steps: TokenSteps = TokenSteps()
    beta_steps: TokenSteps = TokenSteps()
    o_steps: TokenSteps = TokenSteps()
    state_form: int = 0
    conv_slot_step: int = 0
    conv_channel_step: int = 0
    conv_past_step: int = 0
    history: int = 0
    a_log_step: int = 0
    a_log_dtype: int = 0
    dt_bias_step: int = 0
    dt_bias_dtype: int = 0
    key_dim: int = 0
    line: int = 0
    dtypes: tuple[int, ...] = ()
    whole_vectors: int = 0
    width: int = 0
    weight_channel_step: int = 0
    tap_step: int = 0
    weight_dtype: int = 0
    conv_dtype: int = 0

class FinishDecodeParams(NamedTuple):
    norm_groups: int = 0
    value_heads: int = 0
    value_dim: int = 0
    sigmoid_gate: int = 0
    eps: float = 0
    inverse_dim: float = 0
    z_steps: TokenSteps = TokenSteps()
    y_steps: TokenSteps = TokenSteps()
    slot_step: int = 0
    channel_step: int = 0
    past_step: int = 0
    history: int = 0
    state_form: int = 0
    in_place: int = 0
    channels: int = 0
    x_step: int = 0
    batch: BatchParams = BatchParams()

@shader(ConvRunParams)
def conv_rows(*, Type: int | str, Out: int | str, Silu: bool, advanced: Layout | None) -> None: ...

@shader(ConvRunParams)
def conv_tiles(*, Type: int | str, Out: int | str, Silu: bool, advanced: Layout | None) -> None: ...

@shader(DeltaDecodeParams)
def delta_decode(*, Type: int | str, Keys: int | str, Line: int | str, Columns: int | str,
        AlongK: bool, Fused: bool, Whole: bool, state: Layout | None, state_out: Layout | None,
        q: Layout | None, k: Layout | None, v: Layout | None, g: Layout | None, beta: Layout | None,
        o: Layout | None, weight: Layout | None, conv_state: Layout | None, a_log: Layout | None,
        dt_bias: Layout | None) -> None: ...

@shader(DeltaChunkParams)
def delta_prepare(*, Factor: str, Width: int | str, Matrix: bool, q_copy: Layout | None,
        k_copy: Layout | None, mixes: Layout | None, vectors: Layout | None) -> None: ...

@shader(DeltaChunkParams)
def delta_scan(*, T: str, Factor: str, Width: int | str, Parts: int | str, Step: int | str,
        Matrix: bool, Ahead: bool, Paired: bool, mixes: Layout | None,
        vectors: Layout | None) -> None: ...

@shader(DeltaStepParams)
def delta_steps(*, Type: int | str, Keys: int | str, Line: int | str, Columns: int | str,
        Tokens: int | str, AlongK: bool, Fused: bool, q_from: Layout | None, k_from: Layout | None,
        v_from: Layout | None, conv_state: Layout | None) -> None: ...

@shader(FinishDecodeParams)
def finish_decode(*, Type: int | str, Whole: bool, o: Layout | None, z: Layout | None,
        norm: Layout | None, y: Layout | None, x: Layout | None, state: Layout | None,
        state_out: Layout | None) -> None: ...

@shader(LayerFinishParams)
def gdn_finish(*, Type: int | str, Tokens: int | str, stepped: Layout | None,
        chunked: Layout | None) -> None: ...

@shader(GatingParams)
def gdn_gating() -> None: ...

@cpu_kernel(ConvParams, "x", "weight", "bias", "state", "state_out!", "offsets", "lengths", "slots",
        "fresh", "keep", "y!")
def cpu_causal_conv1d() -> None: ...

@cpu_kernel(DeltaRuleParams, "q", "k", "v", "g", "beta", "state", "state_out!", "offsets",
        "lengths", "slots", "fresh", "keep", "o!")
def cpu_gated_delta_rule() -> None: ...

@cpu_kernel(GatingParams, "a", "b", "decay", "dt_bias", "g!", "beta!")
def cpu_gdn_gating() -> None: ...

@cpu_kernel(LayerParams, "qkv", "z", "a", "b", "conv", "a_log", "dt_bias", "norm", "conv_state",
        "conv_state_out!", "state", "state_out!", "offsets", "lengths", "slots", "fresh", "keep",
        "y!")
def cpu_gdn_layer() -> None: ...
