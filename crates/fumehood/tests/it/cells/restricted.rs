//! The restricted namespace, on `process` and inside `native`.

use fumehood::State;

use crate::support::{SECOND, Sleeper, config, start, stdout, value};

/// `pickle.dumps({"data": [1, 2, 3]}, 0)`
const NAMESPACE: &[u8] = b"(dp0\nVdata\np1\n(lp2\nI1\naI2\naI3\nas.";

#[tokio::test]
async fn modules_builtins_and_namespace_work_on_both() {
    for provider in ["process", "native"] {
        let modules = ["datetime", "os.path"];
        let sandbox = start(
            config()
                .provider(provider)
                .allowed_modules(modules)
                .allowed_builtins(["ord"])
                .namespace(NAMESPACE),
        )
        .await;
        for (code, error) in [
            ("import json", "ImportError"),
            ("from sys import path", "ImportError"),
            ("open", "NameError"),
            ("!ls", "SyntaxError"),
        ] {
            assert_eq!(sandbox.execute(code).await.unwrap().error.unwrap().name, error, "{code}");
        }
        let ordinary = "import os, datetime\nclass A(Exception):\n  def __init__(self): super().__init__('a')\n\
                        try: raise A\nexcept Exception as e: data.append(ord(str(e)))\n\
                        os.system('echo child')\ndata, datetime.datetime.strptime('2020', '%Y').year";
        let output = sandbox.execute(ordinary).await.unwrap();
        assert_eq!(
            (&*stdout(&output), output.return_value.as_deref()),
            ("child", Some("([1, 2, 3, 97], 2020)"))
        );
        sandbox.reset().await.unwrap();
        assert_eq!(value(&sandbox, "data").await, "[1, 2, 3]");
    }
}

#[tokio::test]
async fn only_process_is_restricted_by_default() {
    assert!(!start(config().provider("process")).await.execute("import math").await.unwrap().success());
    assert_eq!(value(&start(config().namespace(NAMESPACE)).await, "import math\nmath.prod(data)").await, "6");
}

#[tokio::test]
async fn process_restarts_on_a_timeout_and_leaves_no_child() {
    let (sandbox, sleeper) =
        (start(config().provider("process").allowed_modules(["os"]).timeout(SECOND)).await, Sleeper::new());
    let output =
        sandbox.execute(&format!("import os\nos.system('{sleeper} &')\nwhile True: pass")).await.unwrap();
    assert_eq!(
        (&*output.stderr_text(), output.state),
        ("Execution timed out after 1.0s. Sandbox has been reset.", Some(State::Lost))
    );
    sleeper.ends();
    assert_eq!(value(&sandbox, "2 + 2").await, "4");
}

#[tokio::test]
async fn settings_that_the_guest_cannot_apply_are_errors() {
    for (builder, cause) in
        [(config().allowed_builtins(["opne"]), "'opne'"), (config().namespace("junk"), "unpickled")]
    {
        assert!(start(builder).await.execute("1").await.unwrap_err().cause().contains(cause));
    }
}
