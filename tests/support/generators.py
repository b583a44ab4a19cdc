"""Hard inputs: kinds of keys and ids, memory layouts, and the sizes at planner thresholds."""

import math

import torch

from support.compare import bits

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
NUMBERS = [*FLOATS, torch.int32, torch.int64]
DTYPES = [*NUMBERS, torch.int16, torch.int8, torch.uint8, torch.bool]
INDEX_DTYPES = [torch.int64, torch.int32]


def around_powers_of_two(largest):
    """1, 2, 3, and then 2^k - 1, 2^k and 2^k + 1 up to 2^largest."""
    return sorted({2**k + step for k in range(1, largest + 1) for step in (-1, 0, 1)})


def around_thresholds(plan_for, largest):
    """The sizes up to `largest` on both sides of each change in `plan_for(size)`'s variant."""
    sizes = []
    low = 1
    while low < largest:
        high = min(low + 1 + low // 4, largest)
        variant = plan_for(low).sku.variant
        if plan_for(high).sku.variant != variant:
            while high - low > 1:
                middle = (low + high) // 2
                same = plan_for(middle).sku.variant == variant
                low, high = (middle, high) if same else (low, middle)
            sizes += [low, high]
        low = high
    return sizes


# Values


def small_integers(shape, dtype):
    """From -3 to 3 without 0: sums are exact in any order, and every lost row shows."""
    values = torch.randint(-3, 3, shape, dtype=torch.int8)
    return (values + (values >= 0)).to(dtype)


def random_bits(shape, dtype, device="cpu"):
    """Every bit pattern is as likely as any other, NaNs of both signs included."""
    if dtype == torch.bool:
        return torch.rand(shape, device=device) < 0.5
    count = math.prod(shape) * dtype.itemsize
    return torch.randint(256, (count,), dtype=torch.uint8, device=device).view(dtype).view(shape)


def special_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return torch.tensor([low, low + 1, 0, 1, high // 2, high - 1, high], dtype=dtype)
    info = torch.finfo(dtype)
    plain = bits(torch.tensor([0.0, info.tiny, 1.0, info.max, math.inf, math.nan], dtype=dtype))
    limits = torch.iinfo(plain.dtype)
    # The least subnormal, and the first and last NaN.
    odd = torch.tensor([1, plain[4].item() + 1, limits.max], dtype=plain.dtype)
    positive = torch.cat([plain, odd])
    return torch.cat([positive, positive | limits.min]).view(dtype)


def _draw(pool, like):
    choice = torch.randint(len(pool), like.shape, device=like.device)
    return bits(pool).to(like.device)[choice].view(pool.dtype)


def _sprinkle(x, others, share):
    chosen = torch.rand(x.shape, device=x.device) < share
    return torch.where(chosen, bits(others), bits(x)).view(x.dtype)


def _noise(x):
    return torch.randn(x.shape, dtype=torch.float64, device=x.device)


def _close(x, spread):
    if x.is_floating_point():
        return (1 + spread * _noise(x)).to(x.dtype)
    return (bits(x)[:, :1] + (_noise(x) * 3).to(bits(x).dtype)).view(x.dtype)


def _clusters(x):
    """Groups of keys that differ in their last bits only; their size varies from row to row."""
    rows, length = x.shape
    sizes = 2 ** torch.randint(1, 8, (rows, 1), device=x.device)
    centres = bits(x).gather(1, torch.randint(length, x.shape, device=x.device) // sizes)
    return (centres ^ (bits(random_bits(x.shape, x.dtype, x.device)) & 15)).view(x.dtype)


def _few_bytes_vary(x):
    """In each row some bytes are the same for every key, so a radix sort may skip them."""
    varies = torch.rand(len(x), x.element_size(), device=x.device) < 0.4
    mask = (varies.to(torch.uint8) * 255).view(bits(x).dtype)
    return (bits(x)[:, :1] ^ (bits(random_bits(x.shape, x.dtype, x.device)) & mask)).view(x.dtype)


def _one_swap(x, descending):
    """In order but for one pair of neighbours, which straddles a power of two."""
    x = x.sort(descending=descending).values
    if x.shape[1] > 1:
        right = 2 ** torch.randint((x.shape[1] - 1).bit_length(), (len(x), 1), device=x.device)
        pair = torch.cat([right - 1, right], 1)
        x.scatter_(1, pair, x.gather(1, pair.flip(1)))
    return x


def _subnormal(x):
    if x.is_floating_point():
        return (_noise(x) * (torch.finfo(x.dtype).tiny / 8)).to(x.dtype)
    return (_noise(x) * 100).long().to(x.dtype)


# Each takes [rows, length] ordinary keys.
KEY_KINDS = {
    "normal": lambda x: x,
    "random bits": lambda x: random_bits(x.shape, x.dtype, x.device),
    "close": lambda x: _close(x, 1e-5),
    "closer": lambda x: _close(x, 1e-12),
    "close with outliers": lambda x: _sprinkle(_close(x, 1e-5), x, 0.01),
    "closer with specials": lambda x: _sprinkle(
        _close(x, 1e-12), _draw(special_values(x.dtype), x), 0.01
    ),
    "clusters": _clusters,
    "few bytes vary": _few_bytes_vary,
    "clamped": lambda x: x.clamp(0, 1),
    "mostly zero": lambda x: _sprinkle(x, (x * 0), 0.9),
    "few distinct": lambda x: _draw(x.flatten()[:5], x),
    "all equal": lambda x: x[:, :1].expand_as(x).contiguous(),
    "sorted": lambda x: x.sort().values,
    "reversed": lambda x: x.sort(descending=True).values,
    "sorted with ties": lambda x: _draw(x.flatten()[:9], x).sort().values,
    "reversed with ties": lambda x: _draw(x.flatten()[:9], x).sort(descending=True).values,
    "sorted but one": lambda x: _one_swap(x, descending=False),
    "reversed but one": lambda x: _one_swap(x, descending=True),
    "tiny": _subnormal,
    "specials": lambda x: _draw(special_values(x.dtype), x),
    "some specials": lambda x: _sprinkle(x, _draw(special_values(x.dtype), x), 0.1),
}


def make_keys(kind, rows, length, dtype, device):
    """[rows, length] keys of one of KEY_KINDS, or with "mixed" a different kind in each row."""
    if dtype == torch.bool:
        return make_keys(kind, rows, length, torch.int8, device) > 0
    if kind == "mixed":
        kinds = [list(KEY_KINDS)[i] for i in torch.randperm(len(KEY_KINDS))[:rows].tolist()]
        parts = [make_keys(k, -(-rows // len(kinds)), length, dtype, device) for k in kinds]
        return torch.stack(parts, 1).flatten(0, 1)[:rows]
    if dtype.is_floating_point:
        ordinary = torch.randn(rows, length, dtype=dtype, device=device)
    else:
        ordinary = random_bits((rows, length), dtype, device)
    return KEY_KINDS[kind](ordinary)


# Ids


def _zipf(rows, segments):
    ranks = (segments ** torch.rand(rows, dtype=torch.float64)).long() - 1
    return ranks * 7919 % segments


def _runs(rows, segments):
    """Sorted, in runs that are a power of two long or one off, so they end at and by tile edges."""
    lengths = 2 ** torch.randint(10, (rows // 16 + 1,)) + torch.randint(-1, 2, (rows // 16 + 1,))
    return torch.searchsorted(lengths.cumsum(0), torch.arange(rows), right=True) % segments


def hostile_ids(count, segments, dtype=torch.int64):
    """Ids that are all out of range, though some would not be if cut to 32 bits."""
    pool = [-1, -2, -segments - 1, segments, segments + 1, -(2**31), 2**31 - 1]
    if dtype == torch.int64:
        pool += [2**31, 2**32, 2**32 + 1, -(2**32), 2**62, -(2**63), 2**63 - 1]
    return _draw(torch.tensor(pool, dtype=dtype), torch.empty(count))


ID_KINDS = {
    "uniform": lambda rows, segments: torch.randint(segments, (rows,)),
    "zipf": _zipf,
    "sorted": lambda rows, segments: torch.randint(segments, (rows,)).sort().values,
    "runs": _runs,
    "all equal": lambda rows, segments: torch.full((rows,), segments - 1),
    "round robin": lambda rows, segments: torch.arange(rows) % segments,
    "some skipped": _zipf,
    "all skipped": _zipf,
}


def make_ids(kind, rows, segments, dtype=torch.int64):
    ids = ID_KINDS[kind](rows, max(segments, 1)).to(dtype)
    share = {"some skipped": 0.3, "all skipped": 1.0}.get(kind)
    return _sprinkle(ids, hostile_ids(rows, segments, dtype), share) if share else ids


# Layouts

_GUARD = 0x5A
_MARGIN = 64

# name: (dims from innermost to outermost given the rank, innermost stride, padding, offset)
LAYOUTS = {
    "contiguous": (lambda rank: range(rank)[::-1], 1, 0, 0),
    "unaligned": (lambda rank: range(rank)[::-1], 1, 0, 1),
    "half aligned": (lambda rank: range(rank)[::-1], 1, 0, 2),
    "padded": (lambda rank: range(rank)[::-1], 1, 8, 0),
    "oddly padded": (lambda rank: range(rank)[::-1], 1, 1, 0),
    "every other": (lambda rank: range(rank)[::-1], 2, 0, 0),
    "transposed": (lambda rank: range(rank), 1, 0, 0),
    "transposed with gaps": (lambda rank: range(rank), 3, 1, 1),
    "channels last": (lambda rank: [*range(rank)[1:2], *range(rank)[:1:-1], 0][:rank], 1, 0, 0),
}


def lay_out(x, layout):
    """A copy of x in one of LAYOUTS, inside memory that holds a guard pattern."""
    order, stride, padding, offset = LAYOUTS[layout]
    strides = [0] * x.dim()
    for position, dim in enumerate(order(x.dim())):
        strides[dim] = stride
        stride = stride * max(x.shape[dim], 1) + (padding if position < 2 else min(padding, 1))
    memory = bits(x).new_full((stride + 2 * _MARGIN,), _GUARD).view(x.dtype)
    view = memory.as_strided(x.shape, strides, _MARGIN + offset)
    bits(view).copy_(bits(x))
    return view


def guards_intact(view):
    """Whether the memory around and between the elements of a `lay_out` result is unchanged."""
    count = view.untyped_storage().nbytes() // view.element_size()
    memory = bits(view).as_strided((count,), (1,), 0).clone()
    memory.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(_GUARD)
    return bool((memory == _GUARD).all())
