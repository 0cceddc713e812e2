import smtplib
import socketserver
import threading
from email.message import EmailMessage

import pytest
from running.kit import MAILS_FAILURES, boom, new_dag, step


class Conversation(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.calls += 1
        self.wfile.write(b"220 Ready\r\n")
        for line in self.rfile:
            if line.lower() == b"data\r\n":
                self.wfile.write(b"354 Go on\r\n")
                self.server.mails.append(b"".join(iter(self.rfile.readline, b".\r\n")))
            self.wfile.write(b"221 Bye\r\n" if line.lower() == b"quit\r\n" else b"250 OK\r\n")


@pytest.fixture
def server(request):
    with socketserver.TCPServer((getattr(request, "param", "127.0.0.2"), 0), Conversation) as listener:
        listener.calls, listener.mails = 0, []
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        yield listener
        listener.shutdown()


def mailing(address, is_secure=False):
    def send():
        mail = EmailMessage()
        mail["From"], mail["To"], mail["Subject"] = "a@example.com", "b@example.com", "Rows"
        mail.set_content("Three rows")
        with smtplib.SMTP(*address, local_hostname="test") as client:
            if is_secure:
                client.starttls()
                client.login("me", "secret")
            client.send_message(mail)

    with new_dag() as dag:
        step("send", send)
    return dag


def test_mail_for_another_host_stays_in_the_process(run_dag, server):
    result = run_dag(mailing(server.server_address, is_secure=True))

    assert result
    assert [mail.get_content().strip() for mail in result.emails] == ["Three rows"]
    assert server.calls == 0


def test_mail_for_this_machines_own_mail_system_stays_too(run_dag):
    assert len(run_dag(mailing(("localhost", 25))).emails) == 1


@pytest.mark.allow_network("127.0.0.2")
@pytest.mark.parametrize("server", ["127.0.0.2", "127.0.0.1"], indirect=True)
def test_an_allowed_server_and_the_tests_own_get_the_mail(run_dag, server):
    result = run_dag(mailing(server.server_address))

    assert len(result.emails) == len(server.mails) == 1


@pytest.mark.allow_network
def test_a_failure_never_mails_the_people_on_call(run_dag, server, airflow_connections, monkeypatch):
    host, port = server.server_address
    monkeypatch.setenv("AIRFLOW__SMTP__SMTP_HOST", host)
    monkeypatch.setenv("AIRFLOW__SMTP__SMTP_PORT", str(port))
    monkeypatch.setenv("AIRFLOW__EMAIL__EMAIL_BACKEND", "a_service.send")
    airflow_connections({"smtp_default": f"smtp://{host}:{port}?disable_ssl=true"})
    with new_dag() as dag:
        step("load", boom, email="oncall@example.com")

    assert bool(run_dag(dag).emails) == MAILS_FAILURES
    assert server.calls == 0
