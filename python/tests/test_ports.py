"""The forms that `ports=` takes."""

import socket

import pytest

import railcast


def join(ports):
    return railcast.join(elastic=True, provider="tcp", nics=["lo"], ports=ports)


@pytest.mark.parametrize(
    "form",
    [int, str, lambda port: range(port, port + 1), lambda port: (port, port), "{0}:{0}".format],
)
def test_each_form_names_just_that_port(form):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(railcast.Error, match=f"every port from {port} to {port} is in use"):
            join(form(port))
    with join(form(port)):
        socket.create_connection(("127.0.0.1", port)).close()


@pytest.mark.parametrize("ports", [0, (7100, 7000), range(7000, 7100, 2), [1, 2, 3], "any"])
def test_what_is_no_range_is_refused_by_name(ports):
    with pytest.raises(railcast.Error, match="RAILCAST_PORTS"):
        join(ports)
