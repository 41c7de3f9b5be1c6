//! The rules of WSK, and of the IRPs and MDLs that go with it.

use std::sync::{Mutex, mpsc};
use std::thread;

use testbed::native::Cpu;
use testbed::net::{Network, Variety};
use testbed::{Config, Machine, Report, Rule, Status};

use crate::planted::*;
use crate::wsk::*;

fn config() -> Config {
    on(&Network::new(), 1)
}

fn with_client(body: impl FnOnce(Cpu<'_>, Client) -> Step) -> Report {
    run_on(config(), |cpu| body(cpu, Client::new(cpu)?))
}

fn with_unbound(body: impl FnOnce(Cpu<'_>, Socket) -> Step<Status>) -> Report {
    with_client(|cpu, client| body(cpu, client.socket(cpu, UDP, recorder(cpu).0)?).map(drop))
}

fn with_socket<R>(body: impl FnOnce(Cpu<'_>, Socket) -> Step<R>) -> Report {
    with_client(|cpu, client| body(cpu, client.listen(cpu, node(1), recorder(cpu).0)?).map(drop))
}

/// Runs `body` while a send is pending, and then lets that complete.
fn in_flight<R>(body: impl FnOnce(Cpu<'_>, Socket, Buffer, u64) -> Step<R>) -> Report {
    let Node { machine, socket, .. } = Node::new(config(), node(1));
    machine.network().hold_sends(true);
    machine.system().run(|cpu| {
        let (buffer, request) = (Buffer::new(cpu, b"data")?, socket.client.request(cpu)?);
        assert_eq!(socket.start_send(cpu, node(2), buffer.whole(), request.irp)?, Status::PENDING);
        body(cpu, socket, buffer, request.irp)?;
        machine.network().hold_sends(false);
        assert_eq!(request.finish(cpu)?, (Status::SUCCESS, 4));
        buffer.free(cpu).and_then(|()| socket.end(cpu))
    });
    machine.shutdown()
}

/// Sends with `routine` as the completion routine. It gets the IRP.
fn completing(
    routine: impl Fn(Cpu<'_>, Socket, u64) -> Step<u64> + Send + Sync + 'static,
) -> Report {
    with_socket(|cpu, socket| {
        let (irp, buffer) = (cpu.call("IoAllocateIrp", &[1, 0])?, Buffer::new(cpu, b"data")?);
        let routine = cpu.routine(move |cpu, arguments| routine(cpu, socket, arguments.get(1)));
        set_completion(cpu, irp, routine, 0, 0xE0)?;
        socket.start_send(cpu, node(2), buffer.whole(), irp)?;
        buffer.free(cpu).and_then(|()| socket.end(cpu))
    })
}

/// Has `callback` hear of its socket's death, which it does on this thread.
fn receiving(callback: impl Fn(Cpu<'_>) -> Step<u64> + Send + Sync + 'static) -> Report {
    let machine = boot(config());
    inside(&machine, |cpu| {
        Client::new(cpu)?.listen(cpu, node(1), cpu.routine(move |cpu, _| callback(cpu)))
    });
    machine.network().kill_socket(1);
    machine.shutdown()
}

fn wait_on_set_event(cpu: Cpu<'_>) -> Step<u64> {
    let event = zeroed(3);
    cpu.call("KeInitializeEvent", &[event, 0, 1])?;
    cpu.call("KeWaitForSingleObject", &[event, 0, 0, 0, 0])
}

fn capture(machine: &Machine, registration: u64, milliseconds: u32) -> Status {
    let arguments = [registration, milliseconds.into(), zeroed(2)];
    status(inside(machine, |cpu| cpu.call("WskCaptureProviderNPI", &arguments)))
}

#[test]
fn a_capture_waits_for_the_provider_or_the_deregistration() {
    let machine = boot(idle().without_wsk());
    let [first, second, newer] =
        [0x100, 0x100, 0x200].map(|version| inside(&machine, |cpu| register(cpu, version)));
    let call = |name, registration| inside(&machine, |cpu| cpu.call(name, &[registration]));
    assert_eq!([0, 1].map(|wait| capture(&machine, first, wait)), [Status::DEVICE_NOT_READY; 2]);
    thread::scope(|scope| {
        let machine = &machine;
        let [woken, served] =
            [first, second].map(|it| scope.spawn(move || capture(machine, it, u32::MAX)));
        thread::sleep(SHORT);
        call("WskDeregister", first);
        assert_eq!(woken.join().unwrap(), Status::DEVICE_NOT_READY);
        machine.network().start_wsk();
        assert_eq!(served.join().unwrap(), Status::SUCCESS);
    });
    assert_eq!(capture(&machine, first, u32::MAX), Status::DEVICE_NOT_READY);
    assert_eq!(capture(&machine, newer, 0), Status::NOINTERFACE);
    call("WskReleaseProviderNPI", second);
    call("WskDeregister", second);
    call("WskDeregister", newer);
    assert_clean(machine.shutdown());
}

#[test]
fn a_registration_is_balanced_and_stays_in_place() {
    let calls = |names: &'static [&str]| {
        with_client(|cpu, client| {
            names.iter().try_for_each(|name| cpu.call(name, &[client.registration]).map(drop))
        })
    };
    assert_broke(calls(&["WskReleaseProviderNPI"; 2]), Rule::Socket, "not captured");
    let twice = calls(&["WskReleaseProviderNPI", "WskDeregister", "WskDeregister"]);
    assert_broke(twice, Rule::Socket, "twice");
    assert_broke(calls(&["WskReleaseProviderNPI"]), Rule::Leak, "a WSK registration");
    let moved = with_client(|cpu, client| {
        cpu.call("WskDeregister", &[memory(&cpu.read::<[u64; 3]>(client.registration)?)]).map(drop)
    });
    assert_broke(moved, Rule::Socket, "moved");
    let again = with_client(|cpu, client| {
        cpu.call("WskRegister", &[memory(&[0, memory(&[0x100, 0])]), client.registration]).map(drop)
    });
    assert_broke(again, Rule::Socket, "in use");
    let short_lived = run(|cpu| {
        let (dispatch, registration) = (memory(&[0x100, 0]), zeroed(3));
        cpu.call("WskRegister", &[memory(&[0, dispatch]), registration])?;
        cpu.write(dispatch, &0_u64)?;
        cpu.call("WskDeregister", &[registration]).map(drop)
    });
    assert_broke(short_lived, Rule::Socket, "outlasted");
    let released = with_client(|cpu, client| {
        cpu.call("WskReleaseProviderNPI", &[client.registration])?;
        client.socket(cpu, UDP, 0).map(drop)
    });
    assert_broke(released, Rule::Socket, "not captured");
    let forged = with_client(|cpu, it| Client { handle: 8, ..it }.socket(cpu, UDP, 0).map(drop));
    assert_broke(forged, Rule::Socket, "no WSK client");
    assert_broke(run(|cpu| register(cpu, 0x1_0100).map(drop)), Rule::Parameter, "Reserved");
}

#[test]
fn what_never_ends_hangs_and_what_is_left_leaks() {
    let impatient = || idle().hang_limit(SHORT);
    let captured = run_on(impatient(), |cpu| {
        cpu.call("WskDeregister", &[Client::new(cpu)?.registration]).map(drop)
    });
    assert_broke(captured, Rule::Hang, "WSK provider");
    let open = run_on(impatient(), |cpu| Client::new(cpu)?.socket(cpu, UDP, 0)?.client.end(cpu));
    assert_broke(open, Rule::Hang, "each socket");
    let unready = run_on(impatient().without_wsk(), |cpu| {
        cpu.call("WskCaptureProviderNPI", &[register(cpu, 0x100)?, u64::MAX, zeroed(2)]).map(drop)
    });
    assert_broke(unready, Rule::Hang, "WSK provider");
    assert_broke(with_socket(|_, _| Ok(())), Rule::Leak, "a WSK socket");
    assert_broke(run(|cpu| cpu.call("IoAllocateIrp", &[1, 0]).map(drop)), Rule::Leak, "IRP from");
}

#[test]
fn only_a_capture_without_a_wait_is_for_dispatch_level() {
    let at_dispatch = |wait| {
        with_client(|cpu, client| {
            cpu.call("KfRaiseIrql", &[2])?;
            cpu.call("WskCaptureProviderNPI", &[client.registration, wait, zeroed(2)])?;
            cpu.call("WskReleaseProviderNPI", &[client.registration])?;
            cpu.call("KeLowerIrql", &[0]).and_then(|_| client.end(cpu))
        })
    };
    assert_clean(at_dispatch(0));
    assert_broke(at_dispatch(1), Rule::Irql, "a timeout");
}

#[test]
fn client_controls_come_first_and_static_callbacks_are_for_every_socket() {
    let make_static = |cpu: Cpu<'_>, client: Client| {
        assert_eq!(client.control(cpu, 8, 4, memory(&[1]), 0)?, Status::SUCCESS);
        client.control(cpu, 7, 16, callback_control(ENABLE), 0)
    };
    let machine = boot(config());
    let (socket, received) = inside(&machine, |cpu| {
        let (client, (on_receive, received)) = (Client::new(cpu)?, recorder(cpu));
        assert_eq!(make_static(cpu, client)?, Status::SUCCESS);
        let socket = client.socket(cpu, UDP, on_receive)?;
        socket.bind(cpu, node(1))?;
        socket.send(cpu, node(1), b"static").map(|_| (socket, received))
    });
    Node { machine, socket, received }.next();

    assert_broke(with_unbound(|cpu, it| make_static(cpu, it.client)), Rule::Socket, "first socket");
    let with_irp = with_client(|cpu, it| it.control(cpu, 8, 4, memory(&[1]), 8).map(drop));
    assert_broke(with_irp, Rule::Socket, "no IRP");
    let deaf = with_client(|cpu, it| make_static(cpu, it).and(it.socket(cpu, RAW, 0)).map(drop));
    assert_broke(deaf, Rule::Socket, "no WskReceiveFromEvent");
    let switched = with_client(|cpu, client| {
        make_static(cpu, client)?;
        client.listen(cpu, node(1), recorder(cpu).0).map(drop)
    });
    assert_broke(switched, Rule::Socket, "static");
}

#[test]
fn options_and_sends_have_their_place_around_the_bind() {
    assert_broke(with_unbound(|cpu, it| it.send(cpu, node(2), b"x")), Rule::Socket, "not bound");
    let early = with_unbound(|cpu, it| it.set_callback(cpu, ENABLE, 0));
    assert_broke(early, Rule::Socket, "after the bind");
    assert_broke(with_socket(|cpu, it| it.set(cpu, EXCLUSIVE, 1)), Rule::Socket, "before the bind");
    let with_irp = with_socket(|cpu, it| it.set_callback(cpu, ENABLE, it.client.request(cpu)?.irp));
    assert_broke(with_irp, Rule::Socket, "takes no IRP");
    let set = |output, irp| [0, 19, 0, 4, memory(&[1]), 0, output, 0, irp];
    let without_irp = with_socket(|cpu, it| it.call(cpu, Socket::CONTROL, &set(0, 0)));
    assert_broke(without_irp, Rule::Socket, "needs an IRP");
    let with_output = with_socket(|cpu, it| it.call(cpu, Socket::CONTROL, &set(8, 0)));
    assert_broke(with_output, Rule::Socket, "no output");
    let flags = with_unbound(|cpu, it| it.perform(cpu, Socket::BIND, &[sockaddr(ANY), 1]));
    assert_broke(flags, Rule::Parameter, "Flags");
    for [flags, to, control_size] in [[1, sockaddr(ANY), 0], [0; 3], [0, sockaddr(ANY), 24]] {
        let arguments = [zeroed(3), flags, to, control_size, 0];
        let sent = with_socket(|cpu, it| it.perform(cpu, Socket::SEND_TO, &arguments));
        assert_broke(sent, Rule::Parameter, "Flags");
    }
}

#[test]
fn the_rest_of_wsk_is_unmodelled() {
    let tcp = with_client(|cpu, client| client.socket(cpu, [1, 6], 0).map(drop));
    assert_broke(tcp, Rule::Unmodelled, "datagram sockets");
    assert_broke(with_socket(|cpu, it| it.set(cpu, [0, 4], 1)), Rule::Unmodelled, "option");
    assert_broke(with_socket(|cpu, it| it.call(cpu, 56, &[])), Rule::Unmodelled, "WskSendMessages");
    assert_broke(receiving(|_| Ok(code(Status::PENDING))), Rule::Unmodelled, "keep datagrams");
    let send = |buffer, size| [buffer, 0, sockaddr(node(2)), size, zeroed(3)];
    let owned = with_client(|cpu, it| {
        cpu.call("WskSocket", &[it.handle, 2, 2, 17, 4, 0, 0, 8, 0, 0, 0]).map(drop)
    });
    let endless = with_socket(|cpu, it| {
        let mdl = Buffer::new(cpu, b"x")?.mdl;
        cpu.write(mdl, &mdl)?;
        it.perform(cpu, Socket::SEND_TO, &send(memory(&[mdl, 0, 17]), 0))
    });
    let headless = with_client(|cpu, client| {
        let raw = client.socket(cpu, RAW, 0)?;
        raw.bind(cpu, node(1)).and_then(|_| raw.send(cpu, node(2), b"x")).map(drop)
    });
    let cases = [
        (owned, "no owner"),
        (endless, "at most 16 MDLs"),
        (headless, "IP_HDRINCL"),
        (with_client(|cpu, it| it.control(cpu, 2, 0, 0, 0).map(drop)), "control code 2"),
        (with_socket(|cpu, it| it.call(cpu, Socket::CONTROL, &[1])), "only sets"),
        (with_socket(|cpu, it| it.perform(cpu, Socket::SEND_TO, &send(zeroed(3), 16))), "PKTINFO"),
        (with_socket(|cpu, it| it.perform(cpu, Socket::SEND_TO, &send(zeroed(3), 24))), "PKTINFO"),
    ];
    cases.into_iter().for_each(|(report, words)| assert_broke(report, Rule::Unmodelled, words));
}

#[test]
fn an_irp_needs_a_completion_routine_that_keeps_it() {
    let send_with = |locations, control| {
        with_socket(|cpu, socket| {
            let irp = cpu.call("IoAllocateIrp", &[locations, 0])?;
            if locations > 0 {
                set_completion(cpu, irp, socket.client.on_completion, 0, control)?;
            }
            socket.start_send(cpu, node(2), zeroed(3), irp)
        })
    };
    assert_broke(send_with(0, 0xE0), Rule::Irp, "no stack location");
    assert_broke(send_with(1, 0xC0), Rule::Irp, "success, error and cancel");
    assert_clean(completing(|cpu, _, irp| cpu.call("IoFreeIrp", &[irp]).map(|_| KEEP_IRP)));
    assert_broke(completing(|_, _, _| Ok(0)), Rule::Irp, "MORE_PROCESSING_REQUIRED");
}

#[test]
fn an_irp_is_reinitialised_before_its_next_use() {
    let send_twice = |between: Option<&str>| {
        with_socket(|cpu, socket| {
            let irp = cpu.call("IoAllocateIrp", &[1, 0])?;
            let keep = cpu.routine(|_, _| Ok(KEEP_IRP));
            for _ in 0..2 {
                set_completion(cpu, irp, keep, 0, 0xE0)?;
                socket.start_send(cpu, node(2), zeroed(3), irp)?;
                between.map(|name| cpu.call(name, &[irp, 0])).transpose()?;
            }
            cpu.call("IoFreeIrp", &[irp]).and_then(|_| socket.end(cpu))
        })
    };
    assert_clean(send_twice(Some("IoReuseIrp")));
    assert_broke(send_twice(None), Rule::Irp, "without IoReuseIrp");
    let freed = run(|cpu| {
        let irp = cpu.call("IoAllocateIrp", &[1, 0])?;
        (0..2).try_for_each(|_| cpu.call("IoFreeIrp", &[irp]).map(drop))
    });
    assert_broke(freed, Rule::Irp, "has been freed");
}

#[test]
fn what_is_in_flight_is_left_alone() {
    assert_clean(in_flight(|_, _, _, _| Ok(())));
    for name in ["IoFreeIrp", "IoReuseIrp"] {
        assert_broke(in_flight(|cpu, _, _, irp| cpu.call(name, &[irp, 0])), Rule::Irp, "in flight");
    }
    let cases = [
        (in_flight(|cpu, it, _, irp| it.start_send(cpu, node(2), zeroed(3), irp)), "still in"),
        (in_flight(|cpu, _, _, irp| set_completion(cpu, irp, 8, 0, 0xE0)), "was written"),
        (in_flight(|cpu, _, it, _| cpu.call("IoFreeMdl", &[it.mdl])), "MDL is released"),
        (in_flight(|cpu, _, it, _| cpu.call("ExFreePool", &[it.data])), "data is released"),
        (in_flight(|cpu, _, it, _| cpu.write(it.data, b"late")), "data was changed"),
        (in_flight(|cpu, _, it, _| cpu.write(it.mdl + 40, &2_u32)), "MDL was changed"),
    ];
    cases.into_iter().for_each(|(report, words)| assert_broke(report, Rule::Irp, words));
}

/// Changes the word at `address` while the IRP of `call` is pending.
fn changing(address: u64, call: impl Fn(Cpu<'_>, Socket, u64) -> Step<Status>) -> Report {
    let Node { machine, socket, .. } =
        Node::new(config().socket_variety(Variety::seeded(1)), node(1));
    let ((entered, has_entered), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = Mutex::new(released);
    machine.system().run(|cpu| {
        // One thread completes all that is late, and this send's completion routine holds it up.
        let stall = cpu.routine(move |_, _| {
            entered.send(()).unwrap();
            _ = released.lock().unwrap().recv();
            Ok(KEEP_IRP)
        });
        let irp = cpu.call("IoAllocateIrp", &[1, 0])?;
        set_completion(cpu, irp, stall, 0, 0xE0)?;
        machine.network().hold_sends(true);
        socket.start_send(cpu, node(2), zeroed(3), irp)?;
        machine.network().hold_sends(false);
        has_entered.recv_timeout(LONG).unwrap();
        loop {
            let request = socket.client.request(cpu)?;
            call(cpu, socket, request.irp)?;
            if !request.is_done(cpu)? {
                cpu.write(address, &0_u32)?;
                drop(release);
                return request.wait(cpu);
            }
        }
    });
    machine.shutdown()
}

#[test]
fn an_options_value_and_control_data_last_until_the_completion() {
    let value = memory(&[1]);
    let option = changing(value, |cpu, socket, irp| {
        socket.call(cpu, Socket::CONTROL, &[0, 19, 0, 4, value, 0, 0, 0, irp])
    });
    assert_broke(option, Rule::Irp, "value was changed");
    let info = memory(&[24, 19 << 32, word(*node(1).ip())]);
    let control = changing(info + 16, |cpu, socket, irp| {
        socket.call(cpu, Socket::SEND_TO, &[zeroed(3), 0, sockaddr(node(2)), 24, info, irp])
    });
    assert_broke(control, Rule::Irp, "control data was changed");
}

#[test]
fn a_buffer_lies_within_mdls_of_resident_memory() {
    let send = |describe: fn(Cpu<'_>, Buffer) -> Step<[u64; 3]>| {
        with_socket(|cpu, socket| {
            let buffer = memory(&describe(cpu, Buffer::new(cpu, b"data")?)?);
            socket.start_send(cpu, node(2), buffer, socket.client.request(cpu)?.irp)
        })
    };
    let build = |flags, length, then: &'static [&str]| {
        run(|cpu| {
            let data = cpu.call("ExAllocatePool2", &[flags, 8, TAG])?;
            let mdl = cpu.call("IoAllocateMdl", &[data, length, 0, 0, 0])?;
            cpu.call("MmBuildMdlForNonPagedPool", &[mdl])?;
            then.iter().try_for_each(|name| cpu.call(name, &[mdl, 0, 0, 0, 0, 0]).map(drop))
        })
    };
    let cases = [
        (send(|_, it| Ok([it.mdl, 1, 4])), "longer than its MDLs"),
        (send(|_, it| Ok([it.mdl, 4, 1])), "beyond its first"),
        (send(|cpu, it| it.free(cpu).map(|()| [it.mdl, 0, 4])), "freed"),
        (send(|cpu, it| Ok([cpu.call("IoAllocateMdl", &[it.data, 4, 0, 0, 0])?, 0, 4])), "neither"),
        (build(0x100, 8, &[]), "paged"),
        (build(NON_PAGED, 9, &[]), "longer than its block"),
        (build(NON_PAGED, 8, &["MmProbeAndLockPages"]), "already locked"),
        (build(NON_PAGED, 8, &["MmMapLockedPagesSpecifyCache"]), "already mapped"),
        (build(NON_PAGED, 8, &["MmUnlockPages"]), "not locked"),
    ];
    cases.into_iter().for_each(|(report, words)| assert_broke(report, Rule::Mdl, words));
}

#[test]
fn callbacks_neither_wait_nor_recurse() {
    let waits = completing(|cpu, _, _| wait_on_set_event(cpu).map(|_| KEEP_IRP));
    assert_broke(waits, Rule::WaitAtDispatch, "in a completion routine");
    assert_broke(receiving(wait_on_set_event), Rule::WaitAtDispatch, "a wait");
    let recurses = completing(|cpu, it, _| it.set_callback(cpu, ENABLE, 0).map(|_| KEEP_IRP));
    assert_broke(recurses, Rule::Socket, "called in a completion routine");
    assert_broke(receiving(|_| Ok(code(Status::UNSUCCESSFUL))), Rule::Socket, "returns");
    let Node { machine, socket, .. } = Node::new(config(), node(1));
    inside(&machine, |cpu| cpu.write(socket.dispatch, &0_u64));
    machine.network().kill_socket(1);
    assert_broke(machine.shutdown(), Rule::Socket, "outlasted");
}

#[test]
fn a_dpc_that_interrupts_a_completion_routine_may_call_wsk() {
    assert_clean(completing(|cpu, socket, irp| {
        let dpc = zeroed(8);
        let routine = cpu.routine(move |cpu, _| socket.set_callback(cpu, ENABLE, 0).map(code));
        cpu.call("KeInitializeDpc", &[dpc, routine, 0])?;
        cpu.call("KeInsertQueueDpc", &[dpc, 0, 0])?;
        cpu.call("IoFreeIrp", &[irp]).map(|_| KEEP_IRP)
    }));
}

#[test]
fn a_socket_is_closed_once_and_not_under_a_call() {
    let closed = with_socket(|cpu, it| {
        it.close(cpu)?;
        cpu.call("WskCloseSocket", &[it.object, it.client.request(cpu)?.irp])
    });
    assert_broke(closed, Rule::Socket, "has been closed");
    // The IRP has completed, but the call has not returned.
    let under_call = completing(|cpu, socket, _| {
        let system = cpu.system();
        thread::spawn(move || system.run(|cpu| socket.close(cpu))).join().unwrap();
        Ok(KEEP_IRP)
    });
    assert_broke(under_call, Rule::Socket, "has not returned");
}

/// Runs `body` while the socket's callback runs. `body` gets the means to let that return.
fn during_callback(body: impl FnOnce(Cpu<'_>, Socket, mpsc::Sender<()>) -> Step) -> Report {
    let ((entered, has_entered), (release, released)) = (mpsc::channel(), mpsc::channel());
    let released = Mutex::new(released);
    with_client(|cpu, client| {
        let callback = cpu.routine(move |_, _| {
            entered.send(()).unwrap();
            _ = released.lock().unwrap().recv();
            Ok(0)
        });
        let socket = client.listen(cpu, node(1), callback)?;
        socket.send(cpu, node(1), b"x")?;
        has_entered.recv_timeout(LONG).unwrap();
        body(cpu, socket, release)
    })
}

#[test]
fn a_close_and_a_disabling_wait_for_callbacks() {
    assert_clean(during_callback(|cpu, socket, release| {
        let [disable, close] = [socket.client.request(cpu)?, socket.client.request(cpu)?];
        assert_eq!(socket.set_callback(cpu, DISABLE, 0)?, Status::EVENT_PENDING);
        assert_eq!(socket.set_callback(cpu, DISABLE, disable.irp)?, Status::PENDING);
        assert_eq!(socket.call(cpu, Socket::CLOSE, &[close.irp])?, Status::PENDING);
        thread::sleep(SHORT);
        assert!(!disable.is_done(cpu)? && !close.is_done(cpu)?);
        drop(release);
        assert_eq!([disable.finish(cpu)?.0, close.finish(cpu)?.0], [Status::SUCCESS; 2]);
        socket.client.end(cpu)
    }));
    let closing = during_callback(|cpu, socket, _release| {
        socket.call(cpu, Socket::CLOSE, &[socket.client.request(cpu)?.irp])?;
        socket.send(cpu, node(2), b"x").map(drop)
    });
    assert_broke(closing, Rule::Socket, "being closed");
}

#[test]
fn a_close_cancels_pending_sends_before_it_completes() {
    let Node { machine, socket, .. } = Node::new(config(), node(1));
    machine.network().hold_sends(true);
    inside(&machine, |cpu| {
        let request = socket.client.request(cpu)?;
        socket.start_send(cpu, node(2), zeroed(3), request.irp)?;
        socket.end(cpu)?;
        assert!(request.is_done(cpu)?);
        request.finish(cpu).map(|result| assert_eq!(result, (Status::CANCELLED, 0)))
    });
    assert_clean(machine.shutdown());
}

#[test]
fn a_raw_header_agrees_with_its_send_and_has_an_id() {
    let good = ip_packet(1, node(1), node(2), b"data");
    let cases = [
        (ip_packet(0, node(1), node(2), b"data"), "id is zero"),
        (ip_packet(1, node(1), node(3), b"data"), "destination"),
        (good[..good.len() - 1].to_vec(), "length"),
    ];
    for (packet, words) in cases {
        let sender = Node::new(config(), node(1));
        assert_eq!(sender.send_raw(node(2), &packet), Status::INVALID_PARAMETER);
        assert_broke(sender.machine.shutdown(), Rule::Socket, words);
    }
}

#[test]
fn a_call_that_is_made_to_fail_completes_its_irp() {
    for name in ["WskSocket", "WskControlSocket", "WskBind", "WskSendTo"] {
        assert!(testbed::FallibleCall::routines().any(|routine| routine == name));
        assert_clean(run_on(config().fail_when(move |call| call.routine == name), |cpu| {
            let client = Client::new(cpu)?;
            let failure = match client.try_socket(cpu, UDP, 0)? {
                Err(status) => status,
                Ok(socket) => {
                    let mut status = socket.set(cpu, PKTINFO, 1)?;
                    if status.is_success() {
                        status = socket.bind(cpu, ANY)?;
                    }
                    if status.is_success() {
                        status = socket.send(cpu, node(2), b"x")?;
                    }
                    socket.close(cpu).map(|()| status)?
                }
            };
            assert_eq!(failure, Status::INSUFFICIENT_RESOURCES);
            client.end(cpu)
        }));
    }
}
