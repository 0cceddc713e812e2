from datetime import timedelta
from email.message import EmailMessage

import pytest
from running.kit import MAILS_FAILURES, BaseNotifier, EmailOperator, boom, new_dag, step


class Page(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, text):
        super().__init__()
        self.text = text
        self.sent = []

    def notify(self, context):
        self.sent.append(self.text)


class LoudPage(Page):
    pass


@pytest.mark.skipif(MAILS_FAILURES, reason="this Airflow can send the mail")
def test_a_mail_that_airflow_cannot_render_is_a_warning(run_dag):
    with new_dag() as dag:
        step("load", boom, email="oncall@example.com")

    with pytest.warns(RuntimeWarning, match="could not send its mail.*mark_success_url"):
        assert run_dag(dag).emails == []


@pytest.mark.skipif(not MAILS_FAILURES, reason="this Airflow cannot send the mail")
def test_failures_and_retries_are_mailed_to_the_result(run_dag):
    with new_dag(default_args={"email": ["oncall@example.com"]}) as dag:
        step("load", boom, retries=1, retry_delay=timedelta(hours=1))
        step("quiet", boom, email_on_failure=False)

    result = run_dag(dag)

    assert [type(mail) for mail in result.emails] == [EmailMessage, EmailMessage]
    assert [mail["To"] for mail in result.emails] == ["oncall@example.com"] * 2
    assert "load" in result.emails[1]["Subject"]
    assert "boom" in result.emails[1].get_body().get_content()
    assert result.notifications == []


def test_an_operators_mail_is_kept_with_or_without_a_connection(run_dag, run_task, airflow_connections):
    arguments = {
        "to": "bob@example.com",
        "bcc": "b@example.com",
        "subject": "Für {{ dag.dag_id }}",
        "html_content": "<p>",
    }
    with new_dag() as dag:
        operator = EmailOperator(task_id="mail", **arguments)

    (without,) = run_task(operator).emails
    airflow_connections({"smtp_default": "smtp://me:hunter22@mail.invalid:465?from_email=me%40example.com"})
    result = run_dag(dag)

    assert result
    for mail in (without, *result.emails):
        assert (mail["Subject"], mail["To"], mail["Bcc"]) == (
            "Für under_test",
            "bob@example.com",
            "b@example.com",
        )


def test_each_call_of_a_notifier_is_rendered_anew(backfill):
    page = Page("{{ ti.task_id }} failed on {{ ds }}")
    with new_dag(schedule="@daily", on_failure_callback=Page("{{ dag.dag_id }} failed")) as dag:
        step("load", boom, on_failure_callback=page)

    first, second = backfill(dag, "2025-03-01", "2025-03-02")

    assert [notifier.text for notifier in first.notifications] == [
        "load failed on 2025-03-01",
        "under_test failed",
    ]
    assert second.notifications[0].text == "load failed on 2025-03-02"
    assert page.sent == ["load failed on 2025-03-01", "load failed on 2025-03-02"]


def test_a_notifiers_class_is_a_key_of_stub(run_dag):
    page = LoudPage("{{ ti.task_id }}")
    seen = []
    with new_dag() as dag:
        step("given", on_success_callback=page)
        step("made_late", on_success_callback=lambda context: page(context))

    result = run_dag(dag, stub={Page: lambda context: seen.append(context["ti"].task_id)})

    assert (
        sorted(notifier.text for notifier in result.notifications) == sorted(seen) == ["given", "made_late"]
    )
    assert page.sent == []


def test_a_stand_ins_notifier_is_rendered_and_sends_nothing(run_dag):
    page = Page("{{ var.value.channel }}")
    with new_dag() as dag:
        step("load", on_success_callback=[page, boom])

    result = run_dag(dag, only=[])

    assert [notifier.text for notifier in result.notifications] == ["placeholder__channel__"]
    assert page.sent == result.callback_errors == []
