use fumehood::{Capability, Language, Limit, State};

use super::Subject;
use crate::support::{SECOND, start, stdout, value};

pub(crate) async fn variables_persist_until_reset(subject: Subject) {
    let sandbox = subject.start().await;
    assert_eq!(value(&sandbox, "a = 6\nb = 7").await, "");
    let output = sandbox.execute("print('hi')\na * b").await.unwrap();
    assert_eq!(
        (&*stdout(&output), output.return_value.as_deref(), output.state),
        ("hi", Some("42"), Some(State::Kept))
    );
    sandbox.reset().await.unwrap();
    assert_eq!(sandbox.execute("a").await.unwrap().error.unwrap().name, "NameError");
}

pub(crate) async fn an_error_is_a_result(subject: Subject) {
    let sandbox = subject.start().await;
    let output = sandbox.execute("x = 1\nraise ValueError('bad')").await.unwrap();
    let error = output.error.unwrap();
    assert_eq!((&*error.name, &*error.message, output.status.code()), ("ValueError", "bad", Some(1)));
    assert_eq!(value(&sandbox, "x").await, "1");
}

pub(crate) async fn a_timeout_tells_the_truth_about_state(subject: Subject) {
    let sandbox = subject.start().await;
    value(&sandbox, "x = 7").await;
    let output = sandbox.cell("print('before')\nwhile True: pass").timeout(SECOND).run().await.unwrap();
    assert_eq!((output.limit, &*output.stdout_text()), (Some(Limit::Timeout), "before\n"));
    let expected =
        if subject.can(Capability::KeepsState) { (State::Kept, Some("7")) } else { (State::Lost, None) };
    assert_eq!(
        (output.state.unwrap(), sandbox.execute("x").await.unwrap().return_value.as_deref()),
        expected
    );
}

pub(crate) async fn interpreters_are_independent(subject: Subject) {
    let sandbox = subject.start().await;
    value(&sandbox, "x = 'default'").await;
    sandbox.cell("x = 'other'").interpreter("other").run().await.unwrap();
    assert_eq!(value(&sandbox, "x").await, "'default'");
    assert_eq!(sandbox.cell("x").interpreter("other").run().await.unwrap().return_value.unwrap(), "'other'");
}

pub(crate) async fn bash_keeps_its_state(subject: Subject) {
    let sandbox = subject.start().await;
    sandbox
        .cell("mkdir d; cd d; V=1; f() { echo $V ${PWD##*/}; }")
        .language(Language::Bash)
        .run()
        .await
        .unwrap();
    assert_eq!(stdout(&sandbox.cell("f").language(Language::Bash).run().await.unwrap()), "1 d");
}

pub(crate) async fn rich_results_come_in_order(subject: Subject) {
    let code = "class Page:\n    def _repr_html_(self): return '<b>last</b>'\ndisplay({'text/plain': 'first'}, raw=True)\nPage()";
    let output = start(subject.config().allowed_builtins(["display"])).await.execute(code).await.unwrap();
    stdout(&output);
    assert_eq!(
        (&*output.results[0]["text/plain"], &*output.results[1]["text/html"]),
        ("first", "<b>last</b>")
    );
}
