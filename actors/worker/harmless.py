"""This module lists the parts of libraries that a load may use and still count as only reading.

Nothing here changes an object that it is given, writes a file, or gives a sample anything of a
global generator's. Whatever is not listed is in doubt, which costs only speed.

A name such as `clip:3` may be given at most three arguments by position, since the next one is an
array to write into. The keywords that do the same are in `HARMFUL_KEYWORDS`.
"""

import math
import sys
import types
from typing import Any

import numpy as np

from tenure.job.origin import is_users

Limits = dict[Any, float]
"""How many arguments each function or method may be given by position."""


def _limits(text: str) -> Limits:
    entries = (each.partition(":") for each in text.split())
    return {name: int(most) if most else math.inf for name, _, most in entries}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FUNCTIONS = {
    "builtins": """abs all any bool bytearray bytes chr dict divmod enumerate filter float format
        frozenset int isinstance iter len list map max memoryview min next open ord pow print range
        repr reversed round set slice sorted str sum tuple zip""",
    "base64": "b64decode b64encode",
    "bisect": "bisect_left bisect_right",
    "gzip": "decompress open",
    "hashlib": "md5 sha1 sha256",
    "io": "BytesIO StringIO",
    "json": "dumps load loads",
    "math": "ceil cos exp floor isnan log log2 prod sin sqrt",
    "os": "fspath getenv listdir pread stat",
    "os.path": "basename dirname exists getsize isfile join splitext",
    "pathlib": "Path",
    "re": "compile findall fullmatch match search split sub",
    "struct": "unpack unpack_from",
    "time": "monotonic perf_counter sleep time",
    "urllib.parse": "quote urljoin urlparse",
    "urllib.request": "Request:1 urlopen:1",
    "zlib": "crc32 decompress",
    "cv2": "cvtColor:2 imdecode:2 imread:2 resize:2",
    "httpx": "get",
    "numpy": """arange argmax:2 array asarray ascontiguousarray clip:3 concatenate:2 empty
        expand_dims flip frombuffer fromfile full full_like load:1 loadtxt max:2 mean:3 memmap min:2
        moveaxis ndarray ones ones_like pad repeat reshape searchsorted squeeze stack:2 std:3
        sum:3 tile transpose where zeros zeros_like""",
    "PIL.Image": "Image fromarray open",
    "requests": "get",
    "soundfile": "read:2",
    "torch": """FloatTensor LongTensor Tensor abs add arange as_tensor cat clamp div empty exp flip
        from_numpy frombuffer full full_like load:2 log mul no_grad ones ones_like sqrt stack sub
        tensor tril where zeros zeros_like""",
    "torch.nn.functional": "interpolate one_hot pad",
    "torchvision.datasets.folder": "default_loader pil_loader",
    "torchvision.io": "decode_image decode_jpeg decode_png read_file read_image",
    "torchvision.transforms.functional": """center_crop crop normalize:3 pil_to_tensor resize
        to_tensor""",
}

MEMBERS = _limits(
    """
    __call__ __getitem__ __len__ __name__
    count decode encode endswith find format from_bytes get hex index items join keys lower lstrip
    partition rpartition rsplit rstrip split splitlines startswith strip upper values zfill
    digest findall group groups hexdigest match search sub
    close exists getvalue is_file name open parent read read_bytes read_text readline readlines seek
    stem suffix with_suffix
    content data download_fileobj get_object head_object headers json ok raise_for_status
    response status status_code text
    T argmax:1 astype:1 bool clamp clip:2 clone contiguous copy:0 detach device div double dtype
    expand flatten flip float half int item long max:1 mean:2 min:1 mul ndim numel numpy permute
    ravel repeat reshape shape size squeeze std:2 sum:2 to tobytes tolist transpose unsqueeze view
    convert crop height mode width
    as_py at column iat iloc loc slice to_dict to_numpy to_pydict to_pylist
    attention_mask ids
    """
)
"""The attributes and methods of libraries' objects that may be used on any object."""

CHANGERS = _names(
    """
    add add_ append clamp_ clear copy_ div_ extend fill fill_ insert masked_fill_ mul_ pop remove
    reverse setdefault sort squeeze_ sub_ unsqueeze_ update zero_
    """
)
"""The methods that change their own object and no other. It must be one that the load has made."""

MAKERS = _names(
    """
    arange array bytearray cat concatenate dict empty full full_like int len list load loads ones
    ones_like set sorted stack tensor zeros zeros_like
    """
)
"""The functions that return a new object. Its items may still be shared."""

COPIERS = _names("astype clone copy json tolist")
"""The methods that do so."""

VIEWS = _names("contiguous float from_numpy long numpy permute reshape to transpose view")
"""The functions and methods whose result shares memory with nothing but their first argument."""

HARMFUL_KEYWORDS = _names(
    "allow_pickle closefd copy dst file inplace mmap_mode out pickle_module weights_only"
)

CLIENTS = ("botocore.client.BaseClient", "httpx.Client", "urllib3.poolmanager.PoolManager")
"""Their makers document that threads may share one of these."""

CLOSED_CLASSES = frozenset(CLIENTS) | _names(
    """
    builtins.range _io._IOBase array.array mmap.mmap datetime.date datetime.timedelta enum.Enum
    os._Environ pathlib.PurePath pathlib._local.PurePath re.Pattern
    numpy.dtype numpy.generic numpy.ndarray torch.Size torch.Tensor torch.device torch.dtype
    pyarrow.lib.Array pyarrow.lib.ChunkedArray pyarrow.lib.Table
    tiktoken.core.Encoding tokenizers.Tokenizer
    """
)
"""A dataset may hold objects of these classes and their subclasses, whose insides are their own."""

_TRANSFORMS = """CenterCrop Compose ConvertImageDtype Grayscale Lambda Normalize PILToTensor Resize
    ToImage ToDtype ToPILImage ToTensor Transform"""
_OPEN_CLASSES = {
    "abc": "ABC",
    "argparse": "Namespace _AttributeHolder",
    "builtins": "bytearray dict float frozenset int list object set slice str tuple",
    "collections": "Counter OrderedDict deque",
    "collections.abc": "Collection Container Iterable Mapping Reversible Sequence Sized",
    "functools": "partial",
    "types": "SimpleNamespace",
    "typing": "Generic",
    "torch.nn": "Identity Module Sequential",
    "torch.utils.data": "ConcatDataset Dataset StackDataset Subset TensorDataset",
    "torchvision.datasets.folder": "DatasetFolder ImageFolder",
    "torchvision.datasets.vision": "StandardTransform VisionDataset",
    "torchvision.transforms": _TRANSFORMS,
    "torchvision.transforms.v2": _TRANSFORMS,
}

# A load can get hold of their objects by the listed functions, though the dataset holds none.
_MADE_CLASSES = {
    "builtins": "bytearray dict list memoryview set",
    "io": "BufferedRandom BytesIO TextIOWrapper",
    "pathlib": "Path",
    "numpy": "memmap",
    "pandas": "DataFrame Series",
    "PIL.Image": "Image",
    "torch": "Tensor",
}


def _imported(table: dict[str, str]) -> list[tuple[Any, float]]:
    """Returns what a table names, as far as it has been imported, each with its limit."""
    return [
        (vars(sys.modules[module])[name], most)
        for module, text in table.items()
        for name, most in _limits(text).items()
        if module in sys.modules and name in vars(sys.modules[module])
    ]


def functions() -> Limits:
    """Returns the functions and classes that a load may call, by `id`, whatever it calls them."""
    ufuncs = [(each, each.nin) for each in vars(np).values() if type(each) is np.ufunc]
    scalars = [(each, math.inf) for each in np.sctypeDict.values()]
    return {
        id(each): most
        for each, most in (*ufuncs, *scalars, *_imported(_FUNCTIONS))
        # The user may have put a function of their own in a library's place.
        if type(each) is not types.FunctionType or not is_users(each.__code__.co_filename)
    }


def open_classes() -> set[type]:
    """Returns the classes that a dataset may be made of, if all that their objects hold may be."""
    return {each for each, _ in _imported(_OPEN_CLASSES)}


def made_classes() -> set[type]:
    return {each for each, _ in _imported(_MADE_CLASSES)}
