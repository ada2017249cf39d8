import gzip
import itertools
import math

import numpy as np
import pytest
from tsplib_files import OPTIMA, instance, shortest_tour

from gradsweep.tasks.routing import read_tour, read_tsplib

INF = math.inf
MATRIX = [[INF, 1, 2, 3], [1, INF, 4, 5], [2, 4, INF, 0], [3, 5, 0, INF]]
POINTS = """NAME: three
TYPE: TSP
DIMENSION: 3
EDGE_WEIGHT_TYPE: EUC_2D
NODE_COORD_SECTION
1 0 0
2 1.5 2
3 10 1
EOF
"""
EXPLICIT = """DIMENSION: 4
EDGE_WEIGHT_TYPE: EXPLICIT
EDGE_WEIGHT_FORMAT: {}
EDGE_WEIGHT_SECTION
{}
"""


@pytest.fixture
def read(tmp_path):
    def read(content, reader=lambda path: read_tsplib(path).distance[0].tolist()):
        path = tmp_path / "añ instance.tsp"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(path)

    return read


@pytest.mark.parametrize("name", ["att48", "bayg29", "bays29", "berlin52", "eil51", "ulysses16"])
def test_published_tours_have_their_published_lengths(name):
    path = instance(name)
    assert read_tsplib(path).length(read_tour(path.with_suffix(".opt.tour"))) == OPTIMA[name]


@pytest.mark.parametrize("name", ["burma14", "gr17", "gr21", "br17"])
def test_instances_with_no_published_tour_have_their_published_optimum(name):
    assert shortest_tour(read_tsplib(instance(name)).distance[0].numpy()) == OPTIMA[name]


@pytest.mark.parametrize(
    ("layout", "numbers"),
    [
        ("FULL_MATRIX", "9 1 2 3 1 9\n4 5 2 4 9 0 3 5 0 9"),
        ("UPPER_ROW", "1 2 3 4 5 0"),
        ("LOWER_ROW", "1 2 4 3 5 0"),
        ("UPPER_COL", "1 2 4 3 5 0"),
        ("LOWER_COL", "1 2 3 4 5 0"),
        ("UPPER_DIAG_ROW", "9 1 2 3 9 4 5 9 0 9"),
        ("LOWER_DIAG_ROW", "9 1 9 2 4 9 3 5 0 9"),
        ("UPPER_DIAG_COL", "9 1 9 2 4 9 3 5 0 9"),
        ("LOWER_DIAG_COL", "9 1 2 3 9 4 5 9 0 9"),
    ],
)
def test_every_layout_gives_the_same_matrix_and_a_zero_is_an_arc(read, layout, numbers):
    display = "DISPLAY_DATA_SECTION\n1 0 0\n2 9 9\n3 5 5\n4 7 7"
    assert read(EXPLICIT.format(layout, numbers) + display) == MATRIX


@pytest.mark.parametrize(
    ("metric", "point", "expected"),
    [
        ("EUC_2D", "1.5 2", 3),  # A half rounds up, not to even.
        ("CEIL_2D", "1 1", 2),
        ("MAN_2D", "1.2 -2.2", 3),
        ("MAX_2D", "1.2 -2.2", 2),
        ("ATT", "10 0", 4),
        ("EUC_3D", "2 3 6", 7),
        ("MAN_3D", "2 3 6", 11),
        ("MAX_3D", "2 3 6", 6),
        ("GEO", "0 1.30", 167),  # One and a half degrees of 111.3 km, plus 1, cut off.
        ("GEO", "-1.30 0", 167),
    ],
)
def test_every_metric(read, metric, point, expected):
    origin = " 0" * len(point.split())
    header = f"DIMENSION: 3\nEDGE_WEIGHT_TYPE: {metric}\nNODE_COORD_SECTION\n"
    assert read(f"{header}3 {point}\n1{origin}\n2{origin}")[0][2] == expected


def test_an_asymmetric_instance_keeps_its_directions(read):
    text = EXPLICIT.format("FULL_MATRIX", " ".join(map(str, range(16))))
    distance = read("TYPE: ATSP\n" + text)
    assert (distance[0][1], distance[1][0]) == (1, 4)
    with pytest.raises(ValueError, match=r"1 to 2 is 1 but the way back is 4; .* TYPE: ATSP"):
        read("TYPE: TSP\n" + text)


@pytest.mark.parametrize(
    ("layout", "numbers"), [("EDGE_LIST", "1 2\n1 3\n-1"), ("ADJ_LIST", "1 2 3 -1\n-1")]
)
def test_edges_that_are_not_listed_are_missing(read, layout, numbers):
    edges = f"EDGE_DATA_FORMAT: {layout}\nEDGE_DATA_SECTION\n{numbers}"
    assert read(POINTS.replace("EOF", edges)) == [[INF, 3, 10], [3, INF, INF], [10, INF, INF]]
    assert read(f"TYPE: HCP\nDIMENSION: 3\n{edges}")[1] == [1, INF, INF]
    with pytest.raises(ValueError, match="must end with its own -1"):
        read(POINTS.replace("EOF", edges[:-3]))


SAVED = {
    "windows": POINTS.replace("\n", "\r\n").encode("utf-8-sig"),
    "latin-1": POINTS.replace("three", "drei Städte: 1").encode("latin-1"),
    "gzip": gzip.compress(POINTS.encode()),
    "case and tabs": POINTS.lower().replace(" ", "\t"),
    "spacing, no end": POINTS.replace(": ", " :").replace("\n", "  \n\n").replace("EOF", ""),
    "remarks": POINTS.replace("TSP", "TSP (a remark)").replace("SECTION", "SECTION :"),
    "order": POINTS.replace("DIMENSION: 3\n", "").replace("EOF", "DIMENSION: 3"),
    "numbers": POINTS.replace("2 1.5 2\n3 10 1", "3 1.0e+01 1 2\n+1.5 2."),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(read, form):
    assert read(SAVED[form]) == [[INF, 3, 10], [3, INF, 9], [10, 9, INF]]


def test_utf_16_is_named(read):
    with pytest.raises(ValueError, match="UTF-16; save it as UTF-8"):
        read(POINTS.encode("utf-16"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (POINTS, "", "is empty"),
        ("DIMENSION: 3\n", "", "DIMENSION is missing"),
        ("DIMENSION: 3", "DIMENSION: 4", "holds 9 numbers, but 4 cities .* need 12"),
        ("DIMENSION: 3", "DIMENSION: 85900", "from 3 to 2000, found '85900'"),
        ("DIMENSION", "DIMENSON", "line 3: .* did you mean DIMENSION"),
        ("NAME: three", "DIMENSION: 3", "line 3: DIMENSION stands twice"),
        ("NAME: three", "1 2 3", "line 1: expected a keyword"),
        ("TSP", "CVRP", "TYPE is CVRP, which is not supported"),
        ("EUC_2D", "XRAY1", "EDGE_WEIGHT_TYPE is XRAY1"),
        ("EUC_2D", "EXPLICIT", "EDGE_WEIGHT_FORMAT is missing"),
        ("NODE_COORD", "DISPLAY_DATA", "NODE_COORD_SECTION is missing"),
        ("1.5", "1,5", "line 7: '1,5' is not a finite number; .* decimals with a point"),
        ("1.5", "nan", "line 7: 'nan' is not a finite number"),
        ("1.5", "1e300", "overflow"),
        ("3 10", "2 10", "lists city 2 2 times"),
        ("3 10", "0 10", "names city 0, but cities are numbered 1 to 3"),
        ("EOF", "FIXED_EDGES_SECTION\n1 2\n-1", "FIXED_EDGES_SECTION is not supported"),
    ],
)
def test_a_bad_file_names_itself_and_the_cause(read, old, new, message):
    with pytest.raises(ValueError, match=f"añ instance.tsp: .*{message}"):
        read(POINTS.replace(old, new))


def test_a_missing_file_and_a_bad_tour(read, tmp_path):
    with pytest.raises(ValueError, match=r"absent\.tsp: cannot be read: No such file"):
        read_tsplib(tmp_path / "absent.tsp")
    assert read("TOUR_SECTION\n1 3\n2", read_tour).tolist() == [[0, 2, 1]]
    with pytest.raises(ValueError, match="lists city 4 0 times"):
        read("DIMENSION: 4\nTOUR_SECTION\n1 3 2 -1", read_tour)


def test_the_reference_solver_equals_brute_force():
    distance = np.random.default_rng(0).random((6, 6))
    tours = np.array(list(itertools.permutations(range(6))))
    best = distance[tours, np.roll(tours, -1, 1)].sum(1).min()
    assert shortest_tour(distance) == pytest.approx(best)
