"""Tables as people save them: the same requests, or an error that names the cause."""

import gzip
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import numpy as np
import pytest

from kvtier.planning.inputs.text import TraceError
from kvtier.planning.inputs.trace import TraceOptions, load_trace
from kvtier.planning.planner.recorded import from_trace
from kvtier.planning.planner.workload import Turns

START = datetime(2023, 11, 30, 23, 59, 30, tzinfo=timezone(timedelta(0)))
SECONDS, INPUTS, OUTPUTS = [0, 4, 61], [374, 1000, 12345], [44, 0, 1200]
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
COMMON = "%d/%b/%Y:%H:%M:%S %z"


def table(header=HEADER, time="%Y-%m-%d %H:%M:%S", number=str, join=",".join):
    moments = [START + timedelta(seconds=seconds) for seconds in SECONDS]
    times = [time(moment) if callable(time) else moment.strftime(time) for moment in moments]
    rows = zip(times, map(number, INPUTS), map(number, OUTPUTS), strict=True)
    return "".join(join(row) + "\n" for row in [header.split(","), *rows])


def quoted(row):
    return ",".join(f'"{cell}"' for cell in row)


def eastward(moment):
    return moment.astimezone(timezone(timedelta(hours=moment.minute % 2)))


PLAIN = table()
FORMS = {
    "plain": PLAIN,
    "semicolons": table(join=";".join),
    "comma-in-a-name": "cost (USD, net);" + table(join=";".join).replace("\n2", "\n0,5;2"),
    "tabs": table(join="\t".join),
    "padded": table(join=" , ".join),
    "quoted": table(join=quoted),
    "empty-columns": table(join=lambda row: f",{','.join(row)},,"),
    "reordered": table(join=lambda row: ",".join(reversed(row))),
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16": table(join="\t".join).encode("utf-16"),
    "cp1252": ("Übersicht\n" + PLAIN).encode("cp1252"),
    "gzip": gzip.compress(PLAIN.encode()),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "no-last-newline": PLAIN.rstrip(),
    "title": 'sep=;\nRequests, "November";;\n;;\n' + table(join=";".join),
    "blank-rows": PLAIN.replace("\n", "\n,,\n\n"),
    "repeated-header": PLAIN.replace("44\n", f"44\n\ufeff{HEADER}\n"),
    "header-words": table("Created At (UTC),Prompt tokens,completion_tokens"),
    "date-and-time": table("Date,Time,input,output", "%d.%m.%Y,%H:%M:%S"),
    "text-column": table(HEADER + ",input", join=lambda row: quoted([*row, "a,\nb"][:4])),
    "iso": table(time="%Y-%m-%dT%H:%M:%S.0000000Z"),
    "compact": table(time="%Y%m%d%H%M%S"),
    "zones": table(time=lambda moment: eastward(moment).isoformat()),
    "browser": table(time=lambda m: f"{eastward(m):%a %b %d %Y %H:%M:%S GMT%z} (Somewhere)"),
    "nginx": table(HEADER.replace("TIMESTAMP", "time_local"), lambda m: f"{eastward(m):{COMMON}}"),
    "apache": table(time=f"[{COMMON}]"),
    "haproxy": table(time="%d/%b/%Y:%H:%M:%S.000"),
    "beside-a-duration": "request_time,"
    + table("time,input,output", COMMON, join=lambda row: ",".join(["0.2", *row]))[4:],
    "day-first": table(time="%d/%m/%Y %H:%M:%S"),
    "month-first": table(time="%m/%d/%Y %I:%M:%S %p"),
    "german": table(time="%d.%m.%Y %H:%M:%S,000", join=";".join),
    "month-names": table(time="%b %d, %Y %H:%M:%S", join=quoted),
    "unix": table(time=lambda moment: str(moment.timestamp())),
    "unix-ms": table(time=lambda moment: f"{moment.timestamp() * 1000:,.0f}", join=quoted),
    "unit-in-header": table(
        "time (ms),input_length,output_length", lambda m: str((m - START).seconds * 1000)
    ),
    "burstgpt": table(
        "Timestamp,Request tokens,Response tokens,Log Type", lambda m: str((m - START).seconds)
    ),
    "thousands": table(number="{:,}".format, join=quoted),
    "thousands-dots": table(number=lambda n: f"{n:,}".replace(",", ".")),
    "thousands-spaces": table(number=lambda n: f"{n:,}".replace(",", "\u202f")),
    "full-width": PLAIN.replace("374", "\uff13\uff17\uff14"),
    "remarks": "```csv\n" + PLAIN.replace("44\n", "44\n# after the restart\n") + "```\n",
    "hash-in-a-cell": table(join=lambda row: ",".join(["#1", *row])),
    "decimals": table(number="{:,.2f}".format, join=quoted),
    "decimal-commas": table(number="{},0".format, join=";".join),
}


@pytest.fixture
def read(tmp_path):
    def parse(data, **options):
        (path := tmp_path / "trace.csv").write_bytes(data.encode() if type(data) is str else data)
        trace = load_trace(path, TraceOptions(**options))
        seconds, inputs, _, outputs, *_ = map(list, zip(*trace.requests, strict=True))
        return SimpleNamespace(
            seconds=seconds, input_tokens=inputs, output_tokens=outputs, sessions=trace.sessions
        )

    return parse


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(read, form):
    got = read(FORMS[form])
    assert np.array(got.seconds) - got.seconds[0] == pytest.approx(SECONDS, abs=1e-4)
    assert (got.input_tokens, got.output_tokens) == (INPUTS, OUTPUTS)


def test_dates_need_an_order_only_where_it_changes_the_plan(read):
    text = f"{HEADER}\n01/02/2024 10:00:00,5,5\n02/02/2024 10:00:00,5,5\n"
    with pytest.raises(TraceError, match=r"line 2: .*01/02/2024.*--date-order"):
        read(text)
    assert np.ptp(read(text, date_order="dmy").seconds) == 86400
    assert np.ptp(read(text, date_order="mdy").seconds) == 31 * 86400
    assert np.ptp(read(text.replace("02/02/2024 10", "01/02/2024 11")).seconds) == 3600


def test_bare_numbers_need_a_unit(read):
    text = f"{HEADER}\n45246.5,5,5\n45246.75,5,5\n"
    with pytest.raises(TraceError, match="--time-unit"):
        read(text)
    assert np.ptp(read(text, time_unit="d").seconds) == 6 * 3600


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "empty"),
        (HEADER, "no requests"),
        ("when,size\n1,2\n", "no header names timestamp or input_tokens.*'when, size'"),
        ("time,input_tokens,prompt_tokens\n1,2,3\n", "line 2: .*could each be the input"),
        (PLAIN + "Total,13719,1244\n", "line 5: TIMESTAMP is 'Total'"),
        (PLAIN.replace("1000", "many"), "line 3: ContextTokens is 'many'"),
        (PLAIN + ",5,5\n", "line 5: timestamp is missing"),
        (PLAIN.replace("1000", "-1"), "line 3: .*not a number of tokens"),
        (PLAIN.replace("1000", "1.5"), "line 3: .*not a number of tokens"),
        (PLAIN.replace("1000", "1e999"), "line 3: .*not a number"),
        (PLAIN.replace("1000", "1,000"), "line 3: it has 4 cells"),
        (PLAIN.replace("1000", '"1000'), "line 3: a quote is opened"),
        (PLAIN[:-12], "line 4: it has 1 cells"),
        (f"{HEADER}\n2024-01-01 10:00,374.000,1\n", "decimal point or separate thousands"),
        (table(time="%M:%S.0"), "line 2: .*a spreadsheet does that"),
        (table(time="%H:%M:%S"), "cross midnight"),
        (table(time="%Y-%m-%d"), "time of day"),
        (table(time="%d/%m/%Y %H:%M").replace("01/12", "12/13"), "no date in the order"),
        (b"PK\x03\x04 and so on", "workbook"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_wrong_or_ambiguous_is_named(read, text, message):
    with pytest.raises(TraceError, match=message):
        read(text)


def test_sessions_give_the_reuse(tmp_path):
    rows = ["30,a,150,10", "0,a,100,20", "5,NULL,70,1", "6,NULL,80,", "10,b,500,5", "100,b,90,5"]
    (path := tmp_path / "t.csv").write_text("\n".join(["time_s,Session ID,input,output", *rows]))
    workload = from_trace(path, TraceOptions(), None, Turns())
    [request], [start], [end], [gap], *_ = workload.reuse
    assert (workload.input_tokens[request], start, end, gap) == (150, 0, 120, 30)
    assert (workload.returning_share, workload.mean_gap_seconds) == (2 / 6, 60)
    assert workload.rate == 5 / 60
    assert sorted(workload.output_tokens) == [1, 5, 5, 10, 20, 256]


def test_times_rounded_to_the_hour_make_no_false_peak(tmp_path):
    rows = [f"2024-01-01 {hour}:00,100,10" for hour in [10] * 360 + [11] * 720]
    (path := tmp_path / "t.csv").write_text("\n".join([HEADER, *rows]))
    assert from_trace(path, TraceOptions(), None, Turns()).rate == 0.2


def test_json_lines_whose_ids_went_through_a_data_frame(tmp_path):
    row = '{"timestamp": %d, "input_length": 512, "hash_ids": [%s]}\n'
    (path := tmp_path / "t").write_text(row % (0, "7") + row % (2000, "7.0"))
    assert from_trace(path, TraceOptions(), None, Turns()).reuse.gap_seconds.tolist() == [2]
    path.write_text(row % (0, "1e17"))
    with pytest.raises(TraceError, match="list of integers"):
        from_trace(path, TraceOptions(), None, Turns())


def test_a_trace_in_azures_format(tmp_path, plan):
    rng = np.random.default_rng(0)
    moments = (START + timedelta(seconds=at) for at in rng.exponential(0.2, 2001).cumsum())
    inputs, outputs = rng.lognormal(7, 1, 2001).astype(int) + 1, rng.integers(1, 600, 2001)
    rows = zip(moments, inputs, outputs, strict=True)
    lines = [HEADER, *(f"{at:%Y-%m-%d %H:%M:%S.%f}0,{sent},{made}" for at, sent, made in rows)]
    (path := tmp_path / "azure.csv").write_text("\n".join(lines))
    lengths = sorted(sum(map(int, line.split(",")[1:])) for line in lines[1:])
    answer = plan("--model llama-3.1-8b --trace", path)
    assert answer["sessions"]["p99"]["tokens"] == lengths[round(0.99 * (len(lengths) - 1))]
    assert answer["kv_bytes_per_session"] == lengths[len(lengths) // 2] * 128 * 1024

    text = "\r\n".join(["Azure, November", lines[0].lower(), *lines[1:]]).replace(",", ";")
    path.write_text(text, "utf-8-sig", newline="")
    assert plan("--model llama-3.1-8b --trace", path) == answer


def test_ids_in_a_code_page_stay_distinct(read):
    rows = ["time_s,input,session", "0,5,Jürgen", "1,6,Jörgen", "2,7,Jürgen"]
    first, second, third = read("\n".join(rows).encode("cp1252")).sessions
    assert first == third != second


def test_utf_16_that_is_cut_short_is_called_so(read):
    with pytest.raises(TraceError, match="damaged or cut short"):
        read(PLAIN.encode("utf-16")[:-1])
