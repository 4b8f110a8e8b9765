use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use crate::servers::Proxy;

#[test]
fn the_proxy_black_holes_closes_and_refuses_connections() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = Proxy::start(&format!("tcp://{}", listener.local_addr().unwrap()));
    let connect = || TcpStream::connect(("127.0.0.1", proxy.port())).unwrap();
    let mut client = connect();
    let (mut server, _) = listener.accept().unwrap();
    let mut byte = [0];

    proxy.set_black_hole(true);
    client.write_all(b"x").unwrap();
    server.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    assert_eq!(server.read(&mut byte).unwrap_err().kind(), ErrorKind::WouldBlock);

    proxy.set_black_hole(false);
    server.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    server.read_exact(&mut byte).unwrap();
    assert_eq!(&byte, b"x");

    proxy.close_connections();
    assert_eq!(client.read(&mut byte).unwrap(), 0);
    assert_eq!(server.read(&mut byte).unwrap(), 0);

    proxy.refuse_connections(true);
    assert_eq!(connect().read(&mut byte).unwrap(), 0);
}

#[test]
fn a_half_open_connection_receives_nothing_and_a_new_connection_works() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = Proxy::start(&format!("tcp://{}", listener.local_addr().unwrap()));
    let connect = || {
        let mut client = TcpStream::connect(("127.0.0.1", proxy.port())).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        server.write_all(b"x").unwrap();
        client.read_exact(&mut [0]).unwrap();
        (client, server)
    };
    let (mut client, mut server) = connect();

    proxy.half_open_connections();
    assert_eq!(server.read(&mut [0]).unwrap(), 0);
    connect();
    client.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn the_proxy_delays_both_directions_and_keeps_reading() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = Proxy::start(&format!("tcp://{}", listener.local_addr().unwrap()));
    let mut client = TcpStream::connect(("127.0.0.1", proxy.port())).unwrap();
    let (mut server, _) = listener.accept().unwrap();

    let (round_trip, started_at) = (Duration::from_millis(200), Instant::now());
    proxy.set_round_trip_delay(round_trip);
    client.write_all(b"x").unwrap();
    server.read_exact(&mut [0]).unwrap();
    server.write_all(b"y").unwrap();
    client.read_exact(&mut [0]).unwrap();
    assert!(started_at.elapsed() >= round_trip);

    // This exceeds the socket buffers, so it completes only if the proxy keeps reading during the
    // delay.
    proxy.set_round_trip_delay(Duration::from_secs(3600));
    client.set_write_timeout(Some(Duration::from_secs(30))).unwrap();
    client.write_all(&vec![0; 32 << 20]).unwrap();
}
