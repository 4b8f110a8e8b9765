//! The macros that generate a test for each case.

/// Generates a module with one test for each case. The [crate's documentation](crate) has an example.
#[macro_export]
macro_rules! conformance {
    (
        $(#[$attribute:meta])* $name:ident,
        $transports:expr,
        unsupported: [$($unsupported:ident),* $(,)?] $(,)?
    ) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            fn __run(case: &str) {
                let unsupported = &[$($crate::__Capability::$unsupported),*];
                $crate::__run($crate::__case(case), unsupported, async { $transports });
            }

            $crate::__with_cases!(__tests { [$(#[$attribute])*] [$($unsupported)*] });
        }
    };
}

/// Generates a module for each group of the list.
#[doc(hidden)]
#[macro_export]
macro_rules! __tests {
    (
        { $attributes:tt $unsupported:tt }
        $($group:ident { $($case:ident $([$($required:ident),+])?)* })*
    ) => {
        $(mod $group {
            $($crate::__test!(
                { $attributes $group $case } [$($($required)+)?] $unsupported $unsupported
            );)*
        })*
    };
}

/// Generates the test of one case, by comparing each required capability with each unsupported one.
///
/// The arguments are the case, the required capabilities that remain, the unsupported capabilities
/// that remain for the first of those, and all unsupported capabilities.
#[doc(hidden)]
#[macro_export]
macro_rules! __test {
    // A macro can only compare an identifier with a literal one, so each capability that a case
    // requires has a rule. Without its rule, the case would run and fail on a transport that lacks it.
    ($test:tt [DelayedDelivery $($_a:ident)*] [DelayedDelivery $($_b:ident)*] $_all:tt) => {
        $crate::__test!(@ignored $test "unsupported: DelayedDelivery");
    };
    ($test:tt [ScheduledPublish $($_a:ident)*] [ScheduledPublish $($_b:ident)*] $_all:tt) => {
        $crate::__test!(@ignored $test "unsupported: ScheduledPublish");
    };
    ($test:tt [CancelSchedule $($_a:ident)*] [CancelSchedule $($_b:ident)*] $_all:tt) => {
        $crate::__test!(@ignored $test "unsupported: CancelSchedule");
    };
    ($test:tt [DeliveryCounting $($_a:ident)*] [DeliveryCounting $($_b:ident)*] $_all:tt) => {
        $crate::__test!(@ignored $test "unsupported: DeliveryCounting");
    };
    ($test:tt [OrderingByKey $($_a:ident)*] [OrderingByKey $($_b:ident)*] $_all:tt) => {
        $crate::__test!(@ignored $test "unsupported: OrderingByKey");
    };
    ($test:tt [Replies $($_a:ident)*] [Replies $($_b:ident)*] $_all:tt) => {
        $crate::__test!(@ignored $test "unsupported: Replies");
    };
    ($test:tt $required:tt [$_different:ident $($unsupported:ident)*] $all:tt) => {
        $crate::__test!($test $required [$($unsupported)*] $all);
    };
    ($test:tt [$_supported:ident $($required:ident)*] [] $all:tt) => {
        $crate::__test!($test [$($required)*] $all $all);
    };
    ({ [$($attribute:tt)*] $group:ident $case:ident } [] [] $_all:tt) => {
        #[test]
        $($attribute)*
        fn $case() {
            super::__run(concat!(stringify!($group), "::", stringify!($case)));
        }
    };
    (@ignored { $_attributes:tt $_group:ident $case:ident } $reason:tt) => {
        mod $case {
            #[test]
            #[ignore = $reason]
            fn unsupported_by_transport() {
                panic!("{}; pass `--skip ::unsupported_by_transport`", $reason);
            }
        }
    };
}
