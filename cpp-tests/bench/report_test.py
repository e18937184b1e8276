"""Runs report.py on invented figures."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

HEADING = "# An <invented> GPU\nrow,allocator,unit,median,lowest,highest\n"


def report(lines):
    with tempfile.TemporaryDirectory() as folder:
        results, chart = Path(folder, "results.csv"), Path(folder, "chart.svg")
        results.write_text(HEADING + "\n".join(lines))
        command = [sys.executable, Path(__file__).with_name("report.py"), results, "--chart", chart]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        labels = [node.text for node in ElementTree.parse(chart).iter()] if chart.exists() else []
    return done, labels


class Report(unittest.TestCase):
    def test_the_best_peer_is_neither_the_floor_nor_millpond_nor_one_that_failed(self):
        done, labels = report(
            [
                "hit-1,floor,ns,5,5,5",
                "hit-1,millpond,ns,100,90,110",
                "hit-1,millpond-expandable,ns,99,99,99",
                "hit-1,cub,ns,700,700,700",
                "hit-1,rmm-pool,ns,350,350,350",
                "hit-1,rmm-arena,failed,,,",
            ]
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("speed over rmm-pool's | 3.50 | at least 4 | **missed** |", done.stdout)
        self.assertIn("| 100 (90-110) |", done.stdout)
        self.assertIn("3.5 x rmm-pool", labels)

    def test_a_higher_rate_is_better_and_so_is_a_smaller_slowdown(self):
        done, _ = report(
            [
                "pipeline,floor,events/s,1000,1000,1000",
                "pipeline,millpond,events/s,960,960,960",
                "hit-1,millpond,ns,100,100,100",
                "hit-16,millpond,ns,160,160,160",
            ]
        )
        self.assertIn("speed over floor's | 0.96 | at least 0.95 | met |", done.stdout)
        self.assertIn("| 1.60 | at most 1.5 | **missed** |", done.stdout)

    def test_a_row_that_is_not_a_speed_may_hold_a_zero(self):
        done, labels = report(
            [
                "limit-1.03/job,millpond,finished,1,1,1",
                "limit-1.03/job,rmm-pool,finished,0,0,0",
                "host-bytes,millpond,bytes,170,170,170",
                "host-bytes,rmm-pool,bytes,0,0,0",
            ]
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("| finishes | out of memory |", done.stdout)
        self.assertNotIn("limit-1.03/job", labels)

    def test_a_failure_of_millpond_or_an_unreadable_file_fails_the_run(self):
        for line, cause in [
            ("hit-8,millpond,failed,,,", "failed in hit-8"),
            ("x", "cannot be read"),
        ]:
            done, _ = report([line])
            self.assertNotEqual(done.returncode, 0)
            self.assertIn(cause, done.stderr)


unittest.main()
