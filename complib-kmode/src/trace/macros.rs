//! The trace macros.

/// Traces an error: `[AL]:function() !ERROR!: text`. Each call site is limited to 10 in 5 seconds,
/// so that an outsider cannot flood the trace.
#[macro_export]
macro_rules! trace_error {
    ($($message:tt)*) => { $crate::trace_message!(Error, $($message)*) };
}

/// Traces a warning: `[AL]:function(): text`.
#[macro_export]
macro_rules! trace_warn {
    ($($message:tt)*) => { $crate::trace_message!(Warning, $($message)*) };
}

/// Traces a step in normal work: `[AL]:function(): text`.
#[macro_export]
macro_rules! trace_info {
    ($($message:tt)*) => { $crate::trace_message!(Information, $($message)*) };
}

/// Traces a detail: `[AL]:function(): text`.
#[macro_export]
macro_rules! trace_verbose {
    ($($message:tt)*) => { $crate::trace_message!(Verbose, $($message)*) };
}

/// Traces `[AL]:function() [` now, and `[AL]:function() ]` however the enclosing block is left.
#[macro_export]
macro_rules! trace_scope {
    ($flags:expr) => {
        let _scope = $crate::trace::enabled($crate::trace::Level::Verbose, $flags).then(|| {
            $crate::trace::Scope::enter(
                $crate::trace_site!(Verbose, $flags, Entry, ""),
                $crate::trace_site!(Verbose, $flags, Exit, ""),
            )
        });
    };
}

/// Traces text that is formatted on the spot, with all of Rust's formatting, and prints it before
/// returning: `trace_text!(passive, Error, AL_DBG_PNP, "{name} is not a number")`. It is not
/// rate-limited, so it is for rare events such as a bad setting.
#[macro_export]
macro_rules! trace_text {
    ($passive:expr, $level:ident, $flags:expr, $($text:tt)+) => {
        if $crate::trace::enabled($crate::trace::Level::$level, $flags) {
            $crate::trace::write_note(
                $passive,
                $crate::trace_site!($level, $flags, Note, "{}"),
                ::core::format_args!($($text)+),
            );
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! trace_message {
    ($level:ident, $flags:expr, $format:literal $(, $argument:expr)* $(,)?) => {{
        const _: () =
            $crate::trace::check_format($format, <[&str]>::len(&[$(::core::stringify!($argument)),*]));
        if $crate::trace::enabled($crate::trace::Level::$level, $flags) {
            #[allow(unused_imports)]
            use $crate::trace::TraceArg as _;
            $crate::trace_site!($level, $flags, Message, $format)
                .write([$(($argument).to_arg()),*]);
        }
    }};
    ($level:ident, $flags:expr, $format:literal $(, $argument:expr)*; $phrase:expr) => {{
        const _: () = $crate::trace::check_format(
            $format,
            <[&str]>::len(&[$(::core::stringify!($argument)),*]) + 1,
        );
        const _: () = assert!(matches!($format.as_bytes(), [.., b'{', b'}']), "a phrase comes last");
        if $crate::trace::enabled($crate::trace::Level::$level, $flags) {
            #[allow(unused_imports)]
            use $crate::trace::TraceArg as _;
            let [format, first, second, third] = $crate::trace::Phrase::to_args(&$phrase);
            $crate::trace_site!($level, $flags, Message, $format)
                .write([$(($argument).to_arg(),)* format, first, second, third]);
        }
    }};
}

#[doc(hidden)]
#[macro_export]
macro_rules! trace_site {
    ($level:ident, $flags:expr, $shape:ident, $format:literal) => {{
        fn f() -> &'static str {
            ::core::any::type_name_of_val(&f)
        }
        static SITE: $crate::trace::Site = $crate::trace::Site::new(
            ($crate::trace::Level::$level, $flags),
            ($crate::trace::Shape::$shape, $format),
            f,
        );
        &SITE
    }};
}
