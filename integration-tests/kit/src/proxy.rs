//! A proxy that injects network faults between a client and a test server.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use url::Url;

/// The maximum number of reads that are buffered for their delay, per direction.
const MAX_DELAYED_READS: usize = 4096;

/// A TCP proxy on loopback. It runs on threads, so it is independent of the test's async runtime.
pub struct Proxy {
    url: Url,
    address: SocketAddr,
    network: Arc<Network>,
}

#[derive(Default)]
struct Network {
    state: Mutex<State>,
    state_changed: Condvar,
}

#[derive(Default)]
struct State {
    is_refusing: bool,
    black_hole: bool,
    /// The bytes whose next occurrence turns `black_hole` on.
    black_hole_trigger: Option<Vec<u8>>,
    is_closed: bool,
    /// The number of connections accepted so far.
    accepted_count: u64,
    /// Connections with an index below this count forward nothing.
    stalled_count: u64,
    one_way_delay: Duration,
    sockets: Vec<Weak<TcpStream>>,
    /// The subset of `sockets` that is connected to the server.
    server_sockets: Vec<Weak<TcpStream>>,
}

impl Proxy {
    /// Starts a proxy to the host and port of `url`.
    pub fn start(url: &str) -> Self {
        let mut url = Url::parse(url).unwrap();
        let default_port = (url.scheme() == "amqp").then_some(5672);
        let server = url.socket_addrs(|| default_port).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        url.set_ip_host(address.ip()).unwrap();
        url.set_port(Some(address.port())).unwrap();

        let network = Arc::<Network>::default();
        thread::spawn({
            let network = network.clone();
            move || network.accept_connections(&listener, &server)
        });
        Self { url, address, network }
    }

    /// The server's URL, with the proxy's host and port.
    pub fn url(&self) -> String {
        self.url.to_string()
    }

    /// The port that the proxy listens on.
    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// Closes every open connection, at both ends.
    pub fn close_connections(&self) {
        let sockets = std::mem::take(&mut self.network.state.lock().sockets);
        for socket in sockets.iter().filter_map(Weak::upgrade) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        self.network.state.lock().stalled_count = 0;
        self.network.state_changed.notify_all();
    }

    /// Closes the server side of every open connection. Each client receives nothing until
    /// [`Self::close_connections`], and new connections work. This simulates a failover behind one
    /// address.
    pub fn half_open_connections(&self) {
        let mut state = self.network.state.lock();
        state.stalled_count = state.accepted_count;
        for server in state.server_sockets.drain(..).filter_map(|socket| socket.upgrade()) {
            let _ = server.shutdown(Shutdown::Both);
        }
    }

    /// Stops forwarding on every open connection, in both directions, until
    /// [`Self::close_connections`]. TCP still acknowledges and a close is not forwarded, so the
    /// server keeps each session and its locks. New connections work.
    pub fn stall_connections(&self) {
        let mut state = self.network.state.lock();
        state.stalled_count = state.accepted_count;
    }

    /// Adds `round_trip` to each later round trip, without limiting throughput.
    pub fn set_round_trip_delay(&self, round_trip: Duration) {
        self.network.state.lock().one_way_delay = round_trip / 2;
    }

    /// While `enabled`, a new connection is closed immediately. Open connections are not affected.
    pub fn refuse_connections(&self, enabled: bool) {
        self.network.state.lock().is_refusing = enabled;
    }

    /// While `enabled`, nothing is forwarded in either direction, not even a close. As after a real
    /// partition, the buffered data arrives afterwards, unless [`Self::close_connections`] was
    /// called.
    pub fn set_black_hole(&self, enabled: bool) {
        self.network.state.lock().black_hole = enabled;
        self.network.state_changed.notify_all();
    }

    /// Enables the [black hole](Self::set_black_hole) at the next read that contains `pattern`,
    /// before that read is forwarded.
    pub fn set_black_hole_trigger(&self, pattern: &[u8]) {
        self.network.state.lock().black_hole_trigger = Some(pattern.to_vec());
    }

    /// Whether the [black hole](Self::set_black_hole) is enabled.
    pub fn is_black_hole(&self) -> bool {
        self.network.state.lock().black_hole
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.network.state.lock().is_closed = true;
        self.close_connections();
        self.set_black_hole(false);
        // Only a connection wakes the thread that is blocked in `accept_connections`.
        let _ = TcpStream::connect(self.address);
    }
}

impl Network {
    fn accept_connections(self: Arc<Self>, listener: &TcpListener, server: &[SocketAddr]) {
        for client in listener.incoming().flatten() {
            // The lock is held while connecting, so that `close_connections` misses no connection.
            let mut state = self.state.lock();
            if state.is_closed {
                return;
            }
            if state.is_refusing {
                continue;
            }
            let Ok(server) = TcpStream::connect(server) else { continue };
            let (client, server) = (Arc::new(client), Arc::new(server));
            let connection_index = state.accepted_count;
            state.accepted_count += 1;
            state.server_sockets.push(Arc::downgrade(&server));
            for (source, destination) in [(client.clone(), server.clone()), (server, client)] {
                let _ = destination.set_nodelay(true);
                state.sockets.push(Arc::downgrade(&source));
                let network = self.clone();
                thread::spawn(move || {
                    network.forward_stream(connection_index, &source, destination)
                });
            }
        }
    }

    fn forward_stream(
        &self,
        connection_index: u64,
        mut source: &TcpStream,
        destination: Arc<TcpStream>,
    ) {
        let (chunk_sender, chunks) = mpsc::sync_channel(MAX_DELAYED_READS);
        thread::spawn(move || write_delayed_chunks(chunks, &destination));
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let length = source.read(&mut buffer).unwrap_or(0);
            let mut state = self.state.lock();
            let is_in_read = |pattern: &mut Vec<u8>| {
                buffer[..length].windows(pattern.len()).any(|window| window == pattern)
            };
            state.black_hole |= state.black_hole_trigger.take_if(is_in_read).is_some();
            self.state_changed.wait_while(&mut state, |state| {
                state.black_hole || connection_index < state.stalled_count
            });
            let due_at = Instant::now() + state.one_way_delay;
            drop(state);
            if chunk_sender.send((due_at, buffer[..length].to_vec())).is_err() || length == 0 {
                return;
            }
        }
    }
}

/// Writes each chunk at its due time. An empty chunk marks the end of the stream.
fn write_delayed_chunks(chunks: mpsc::Receiver<(Instant, Vec<u8>)>, mut destination: &TcpStream) {
    for (due_at, bytes) in chunks {
        thread::sleep(due_at.saturating_duration_since(Instant::now()));
        if destination.write_all(&bytes).is_err() {
            break;
        }
    }
    let _ = destination.shutdown(Shutdown::Both);
}
