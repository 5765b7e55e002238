from promalloc.web.app import ROUTES
from tests.web.auth.schema_run import run_schemathesis


def test_generated_calls_get_no_500_and_only_the_replies_described(tmp_path):
    done, replies = run_schemathesis(tmp_path, 1, "--phases=fuzzing", "--max-examples=20")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [each for each in replies if each[1] >= 500] == []
    let_in = {endpoint for endpoint, status in replies if status not in (401, 403)}
    assert let_in >= {route.name for route in ROUTES if route.in_openapi and route.allow.roles}
