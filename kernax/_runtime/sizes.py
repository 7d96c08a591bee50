"""Every size and crossover that was chosen by timing, with its reason.

The CPU's figures were timed on two x86 cores. The GPU's are estimates from compiled programs.
"""

import dataclasses
import sys


@dataclasses.dataclass(frozen=True)
class Sizes:
    # Which method runs.
    few_rows: int = 4096
    """Up to here, using every row as a centre is quicker than finding out how many are needed."""
    exact_rows: int = 65536
    """Up to here, SMO is usually done before the first two sizes of a growing model would be."""
    support_per_center: int = 6
    """Steps on m centres take about as long as SMO does with this many times m support vectors."""
    support_per_blocked_center: int = 32
    """The same past `whole_centers`, where steps need far more epochs, against SMO to their tolerance."""
    epochs_before_exact: int = 256
    """Steps with C up to 100 have converged within this many epochs. Those that have not are slow to."""
    differentiated_rows: int = 32768
    """Up to here, an exact fit is a fair price for a gradient that knows which rows lie on a kink."""
    polished_rows: int = 4096
    """Up to here, going on to a far smaller gap takes a differentiated fit little longer."""
    direct_rows: int = 2304
    """Up to here, factoring ridge's whole matrix is as quick as iterating."""
    entry_cost: int = 30
    """In a product, forming an entry takes about as long as this many multiply-adds of a factorisation."""
    spectral_rows: int = 9216
    """Past here, LAPACK's eigendecomposition takes minutes."""
    most_features: int = 4096
    """A linear model's preconditioner is features × features, and past here costs more than the fit."""

    # Growing a model.
    first_centers: int = 512
    """Fewer would save less time than compiling one more size takes."""
    growth: int = 4
    """Each size compiles programs of its own, so the sizes are far apart."""
    most_held_out: int = 20000
    """These are enough to tell a gain of 1%."""

    # Streaming.
    least_streamed_rows: int = 4608
    """Fewer rows than this would make a single chunk."""
    most_remembered: int = 2**23
    """Past this many rows × columns of y, steps that keep nothing for each row are also the quicker."""
    chunk_entries: int = 2**22
    """A chunk with this many numbers is read in the time that the last one takes to learn from."""
    sample_rows: int = 18432
    """A sample that stands for a stream is this long, unless its rows are."""

    # Precision and storage.
    float64_rows: int = 1152
    """Up to here, float64 costs less than finding out whether float32 would do."""
    tries_float32_least_squares: bool = False
    """Least squares on centres uses the weakest directions, which float32 often loses."""
    costly_features: int = 400
    """With fewer features, an entry is computed about as fast as it is written and read back."""
    most_stored_rows: int = 18432
    """Past here, one dual problem reads too little of its matrix to repay computing all of it."""
    small_problem: int = 2304
    """A dual problem up to this long reads most of its matrix, and few columns twice."""
    page_rows: int = 1152
    """A cache's page is about one class of a large problem. Zero rules a cache out."""

    # Preconditioners.
    few_centers: int = 2048
    """Up to here, centres × centres matrices are always cheap enough."""
    whole_centers: int = 4096
    """Past here, the epochs that whole matrices save no longer repay their factorisation."""
    blocks: tuple[int, ...] = (1024,)
    """Otherwise the centres form blocks, of the longest of these lengths that fits."""
    least_rank: int = 576
    """A low-rank preconditioner of this rank costs next to nothing."""
    most_rank: int = 2304
    """Building one costs rows × rank², which past here is more than a few dozen products."""
    cholesky_tiles: tuple[int, int] | None = (288, 576)
    """For small matrices and for large. LAPACK is slow on longer tiles, and XLA on products of shorter."""
    shortest_strip: int = 512
    """A triangular or symmetric product is cut into strips, which slow down if they are any shorter."""
    feature_entries: int = 2**23
    """A sample's features are formed this many at a time, so that their copies stay small."""

    # Products.
    tile_rows: int = 4608
    tile_columns: int = 288
    """Smaller tiles spend their time waking threads, and larger ones fall out of the cache."""
    trip_entries: int = 2304**2
    """The block of a round trip is read back, and at this size is still in the cache."""
    shortest_trip: int = 576
    """Its products slow down on fewer rows."""
    long_row: int = 256
    """From this many features, the inner products take the time and not the kernel's formula."""
    sweep_rows: int = 9216
    """A sweep skips padding in runs of this many rows, which are long enough to hide the branch."""
    batch_rows: int = 2304
    """Shorter minibatches need fewer epochs, but spend their time on the preconditioner."""
    prediction_rows: int = 36864
    """Longer runs of rows predict no faster, and each length compiles a program."""

    # The dual solver.
    whole_problem: int = 1728
    """A problem up to this long is quickest as a single working set."""
    working_set: int = 1152
    """Half this needs more passes over the rows, and twice this has a block too big for the cache."""
    undivided_rows: int = 55296
    """Up to here, starting from cells of neighbours loses time as often as it saves any."""
    longest_cell: int = 27648
    """A cell is solved only roughly, so cutting it again pays from half that length."""
    shared_cores_rows: int = 18432
    """Problems up to this long spend much of their time in SMO, on one core, so they run side by side."""
    variables_per_thread: int = 1728
    """Fewer are solved in the time that it takes to start a thread."""
    work_per_step: float = 2e11
    """This many multiply-adds take about a second, after which Python should have its turn."""
    lanes: int = 0
    """Problems that one program works on at once, in step with each other."""

    def block_lengths(self, n_centers: int) -> tuple[int, ...]:
        """The lengths that blocks of this many centres may have, longest first. Each divides the first."""
        return self.blocks if n_centers > self.whole_centers else self.blocks[-2:]

    def center_length(self, n_centers: int) -> int:
        """The length of a buffer for centres. Wherever blocks may be used, it is a whole number of them."""
        step = 64 if n_centers <= self.few_centers else self.block_lengths(n_centers)[0]
        return -(-n_centers // step) * step


CPU = Sizes()
GPU = Sizes(
    # A card has the bandwidth for the rows' state, and gains far more from float32.
    most_remembered=sys.maxsize,
    tries_float32_least_squares=True,
    # Pages are filled by short loops, each turn of which would wait for the host.
    page_rows=0,
    # Its own library factors a matrix quickly, and in one piece.
    whole_centers=8192,
    blocks=(4096, 2048, 1024, 512),
    cholesky_tiles=None,
    shortest_strip=sys.maxsize,
    feature_entries=sys.maxsize,
    # Every run of rows costs a launch or a wait, so runs are 32 times as long. Tiles follow the budget.
    shortest_trip=72,
    long_row=sys.maxsize,
    sweep_rows=32 * 9216,
    batch_rows=32 * 2304,
    prediction_rows=32 * 36864,
    work_per_step=float("inf"),
    # The fused loop holds a working set in registers, and an H100 has half this many multiprocessors.
    whole_problem=1152,
    # Cells have yet to be timed on a card, which would wait while the host cuts them.
    undivided_rows=sys.maxsize,
    lanes=264,
)
