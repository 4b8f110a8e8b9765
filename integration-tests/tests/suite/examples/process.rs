//! A child process whose output is captured line by line.

use std::{
    io::{BufRead, BufReader, Read},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

type Lines = watch::Receiver<Vec<String>>;

/// The process is killed on drop. A wait that fails panics with the captured output.
pub struct Process {
    child: Child,
    stdout: Lines,
    stderr: Lines,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        Self { child, stdout: spawn_line_reader(stdout), stderr: spawn_line_reader(stderr) }
    }

    /// Waits for a stdout line that equals `expected`.
    pub async fn wait_for_line(&self, expected: &str) {
        self.wait_for_match(&self.stdout, expected, |line| line == expected).await;
    }

    /// Waits for a stderr line that contains `expected`.
    pub async fn wait_for_stderr(&self, expected: &str) {
        self.wait_for_match(&self.stderr, expected, |line| line.contains(expected)).await;
    }

    /// Returns the stdout lines captured so far.
    pub fn lines(&self) -> Vec<String> {
        self.stdout.borrow().clone()
    }

    /// Sends SIGTERM.
    pub fn terminate(&self) {
        let kill = format!("kill -TERM {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Sends SIGKILL, and returns the stdout lines.
    pub async fn kill(mut self) -> Vec<String> {
        self.child.kill().unwrap();
        self.wait_for_exit().await;
        self.lines()
    }

    /// Waits until the process has exited and all of its output is captured.
    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        let exit = async {
            for mut lines in [self.stdout.clone(), self.stderr.clone()] {
                while lines.changed().await.is_ok() {}
            }
            loop {
                match self.child.try_wait().unwrap() {
                    Some(status) => return status,
                    None => sleep(Duration::from_millis(5)).await,
                }
            }
        };
        let status = timeout(WAIT_TIMEOUT, exit).await;
        status.unwrap_or_else(|_| panic!("the process did not end\n{}", self.output()))
    }

    /// Waits for the process to exit, asserts exit code 0, and returns the stdout lines.
    pub async fn wait_for_success(mut self) -> Vec<String> {
        let status = self.wait_for_exit().await;
        assert!(status.success(), "the process ended with {status}\n{}", self.output());
        self.lines()
    }

    /// Returns stdout and stderr, for an assertion message.
    pub fn output(&self) -> String {
        let [stdout, stderr] = [&self.stdout, &self.stderr].map(|lines| lines.borrow().join("\n"));
        format!("--- stdout\n{stdout}\n--- stderr\n{stderr}")
    }

    async fn wait_for_match(
        &self,
        lines: &Lines,
        expected: &str,
        predicate: impl Fn(&str) -> bool,
    ) {
        let mut lines = lines.clone();
        let seen = lines.wait_for(|lines| lines.iter().any(|line| predicate(line)));
        let seen = timeout(WAIT_TIMEOUT, seen).await.is_ok_and(|seen| seen.is_ok());
        assert!(seen, "the process never wrote {expected:?}\n{}", self.output());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn spawn_line_reader(pipe: impl Read + Send + 'static) -> Lines {
    let (sender, lines) = watch::channel(Vec::new());
    thread::spawn(move || {
        for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
            sender.send_modify(|lines| lines.push(String::from_utf8_lossy(&line).into_owned()));
        }
    });
    lines
}
